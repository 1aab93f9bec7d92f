"""The Jupyter kernel that executes a chapter in a build."""

from ipykernel.kernelspec import get_kernel_dict
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager

# Importing and drawing make millions of small objects. Searching them for cycles took a tenth of a build.
COLLECT_SELDOM = "import gc; gc.set_threshold(100_000)"


class OwnKernel(AsyncKernelManager):
    """This Python, whatever kernels are installed, on one thread, since chapters run side by side."""

    @property
    def kernel_spec(self) -> KernelSpec:
        return KernelSpec(**get_kernel_dict(), env={"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"})

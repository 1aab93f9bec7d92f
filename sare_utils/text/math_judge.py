"""math-verify, in a process of its own.

Its time limit is `signal.alarm`, which fails in a thread and on Windows, and cannot stop a power
such as 9^{9^{9^9}}. A process can always be stopped.
"""

import atexit
import json
import logging
import signal
import subprocess
import sys
from contextlib import suppress
from threading import Lock, Timer
from typing import Any

PATIENCE_SECONDS = 5
_turn = Lock()
_running: list[subprocess.Popen[str]] = []


def equivalent(gold: str, answer: str) -> bool:
    """Whether two LaTeX expressions are the same answer. One that takes too long to decide is not."""
    with _turn:
        judge = _judge()
        assert judge.stdin and judge.stdout
        deadline = Timer(PATIENCE_SECONDS, judge.kill)
        deadline.start()
        try:
            print(json.dumps([gold, answer]), file=judge.stdin, flush=True)
            verdict = judge.stdout.readline()
        except BaseException:  # after an interrupt, its late verdict would answer the next question
            _stop()
            raise
        finally:
            deadline.cancel()
        if not verdict:
            _stop()
        return verdict.strip() == "True"


def _judge() -> subprocess.Popen[str]:
    if _running and _running[0].poll() is not None:
        _stop()
    if not _running:
        pipe = subprocess.PIPE
        judge = subprocess.Popen([sys.executable, "-P", __file__], stdin=pipe, stdout=pipe, text=True)
        if not (judge.stdout and judge.stdout.readline()):
            raise RuntimeError("math-verify did not start; its error is above.")
        _running.append(judge)
    return _running[0]


@atexit.register
def _stop() -> None:
    while _running:
        with _running.pop() as judge:
            judge.kill()


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which then stops us
    from math_verify import LatexExtractionConfig, parse, verify

    logging.disable()
    print("ready", flush=True)
    for line in sys.stdin:
        # Unboxed, 2\sqrt{3} would be read as 2.
        gold, answer = (
            parse(f"\\boxed{{{text}}}", [LatexExtractionConfig(boxed_match_priority=0)], parsing_timeout=None)
            for text in json.loads(line)
        )
        # Its tolerances are absolute, so by default any two tiny values are equal.
        zeros = _leading_zeros([*gold, *answer])
        precision = {"float_rounding": max(6, zeros + 5), "numeric_precision": max(15, zeros + 12)}
        print(verify(gold, answer, timeout_seconds=None, **precision), flush=True)


def _leading_zeros(expressions: list[Any]) -> int:
    """How many zeros follow the decimal point in the smallest number that the expressions hold."""
    from sympy import Basic, Expr, MatrixBase, log, preorder_traversal

    zeros = 0
    for expression in expressions:
        if isinstance(expression, MatrixBase):
            zeros = max(zeros, _leading_zeros(list(expression)))
        elif isinstance(expression, Basic):
            for part in preorder_traversal(expression):
                # What a model wrote may be undefined, and sympy then raises errors of many types.
                with suppress(Exception):
                    if isinstance(part, Expr) and part.is_number:
                        zeros = max(zeros, int(-log(abs(part.evalf(strict=True)), 10)))
    return zeros


if __name__ == "__main__":
    _serve()

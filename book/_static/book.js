// Enlarging figures, search results without code, and tables that become cards on a phone.
document.addEventListener("DOMContentLoaded", () => {
  const dialog = document.createElement("dialog");
  dialog.className = "sare-enlarged";
  dialog.setAttribute("aria-label", "The figure, enlarged");
  dialog.innerHTML = '<button type="button">Close</button><div tabindex="0"><img alt=""></div>';
  dialog.addEventListener("click", () => dialog.close());
  document.body.append(dialog);
  for (const link of document.querySelectorAll("a.sare-enlarge")) {
    link.addEventListener("click", (event) => {
      if (event.ctrlKey || event.metaKey || event.shiftKey) return;
      event.preventDefault();
      Object.assign(dialog.querySelector("img"), { src: link.href, alt: link.querySelector("img").alt });
      dialog.showModal();
    });
  }

  // A card needs each cell to name its column.
  for (const table of document.querySelectorAll("article table.table")) {
    const names = [...table.querySelectorAll("thead th")].map((cell) => cell.textContent.trim());
    for (const cell of table.querySelectorAll("tbody td")) {
      if (cell.cellIndex && names.length > 2) cell.dataset.name = names[cell.cellIndex];
    }
  }

  if (typeof Search !== "undefined") {
    // A page that was opened from a folder may not read another, so its results have no excerpts.
    DOCUMENTATION_OPTIONS.SHOW_SEARCH_SUMMARY = location.protocol !== "file:";
    const textOf = Search.htmlToText;
    Search.htmlToText = (html, anchor) => {
      const page = new DOMParser().parseFromString(html, "text/html");
      const notProse = ".cell_input, details.hide, .sare-table, .sare-trace, .sare-downloads, .math";
      const frame = ".bd-header-article, .onlyprint, .bd-toc, footer";
      page.querySelectorAll(`${notProse}, ${frame}`).forEach((each) => each.remove());
      return textOf(page.documentElement.outerHTML, anchor);
    };
  }
});

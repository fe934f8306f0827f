// Only hides and shows what the page already holds, so no completion is ever read as markup.
for (const list of document.querySelectorAll(".browse")) {
  const items = [...list.querySelectorAll("details")];
  const [search, change, more, count] = ["input", "select", "button", "output"].map(
    (tag) => list.querySelector(tag),
  );
  const page = 10;
  let shown = page;
  const show = () => {
    const words = search.value.toLowerCase();
    const matches = items.filter(
      (item) =>
        (!change?.value || item.dataset.change === change.value) &&
        item.textContent.toLowerCase().includes(words),
    );
    const visible = new Set(matches.slice(0, shown));
    for (const item of items) item.hidden = !visible.has(item);
    more.hidden = matches.length <= shown;
    count.value = `${visible.size} of ${matches.length}`;
  };
  list.addEventListener("input", () => {
    shown = page;
    show();
  });
  more.addEventListener("click", () => {
    shown += 4 * page;
    show();
  });
  show();
}

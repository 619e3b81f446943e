// MLflow shows the page in a sandbox, where a link to an anchor goes nowhere.
for (const link of document.querySelectorAll("nav a")) {
  link.addEventListener("click", (event) => {
    if (location.protocol === "blob:") {
      event.preventDefault();
      document.getElementById(link.hash.slice(1)).scrollIntoView();
    }
  });
}

// A browser prints only the sections that are open.
addEventListener("beforeprint", () => {
  const closed = [...document.querySelectorAll("details:not([open])")];
  const setOpen = (open) => closed.forEach((section) => (section.open = open));
  setOpen(true);
  addEventListener("afterprint", () => setOpen(false), { once: true });
});

// The trace explorer's menus. Each trace is a script that calls showTrace with the viewer's HTML.
document.addEventListener("DOMContentLoaded", () => {
  const explorer = document.querySelector(".sare-explorer");
  if (!explorer) return;
  const { models, questions, folder } = JSON.parse(explorer.dataset.menus);
  explorer.innerHTML = `
    <form class="sare-menus">
      <label>Model <select name="model"></select></label>
      <fieldset><legend>Trace</legend></fieldset>
      <label class="wide">Question <select name="question"></select></label>
    </form>
    <p role="status"></p>
    <div></div>`;
  const [menus, status, stage] = explorer.children;
  const { model, question } = menus.elements;
  const outcomesOf = (each) => Object.values(each.traces).flatMap(Object.keys);
  const buttons = ["right", "wrong", "not graded"]
    .filter((outcome) => models.some((each) => outcomesOf(each).includes(outcome)))
    .map((outcome) => {
      const label = menus.querySelector("fieldset").appendChild(document.createElement("label"));
      label.innerHTML = `<input type="radio" name="outcome" value="${outcome}"> ${outcome}`;
      return label.firstChild;
    });
  const tracesOf = (place) => models[model.value].traces[place];
  const chosenOutcome = () => buttons.find((button) => button.checked)?.value;
  let wanted;

  window.showTrace = (number, html) => {
    if (number !== wanted) return; // the reader has moved on
    const shade = stage.querySelector("[name=shade]:checked")?.value;
    stage.innerHTML = html;
    const same = stage.querySelector(`[name=shade][value="${shade}"]`);
    if (same) same.checked = true;
    stage.removeAttribute("aria-busy");
  };

  function listQuestions(kept) {
    const places = Object.keys(models[model.value].traces);
    const option = (place) => {
      const outcomes = Object.keys(tracesOf(place)).sort().join(", ");
      return new Option(`${Number(place) + 1} (${outcomes}): ${questions[place]}`, place);
    };
    question.replaceChildren(...places.map(option));
    if (places.includes(kept)) question.value = kept;
  }

  // What the reader just chose holds, and the other menu gives way if there is no such trace.
  function show(changed) {
    const name = models[model.value].name;
    let outcome = chosenOutcome();
    status.textContent = "";
    if (!(outcome in tracesOf(question.value))) {
      const having = [...question.options].filter((option) => outcome in tracesOf(option.value));
      const next = having.find((option) => option.index > question.selectedIndex) ?? having[0];
      const missing = `${name} has no ${outcome} trace for question ${Number(question.value) + 1}`;
      if (changed === "outcome" && next) {
        question.value = next.value;
        status.textContent = `${missing}, so this is question ${Number(next.value) + 1}.`;
      } else {
        [outcome] = Object.keys(tracesOf(question.value));
        buttons.find((button) => button.value === outcome).checked = true;
        if (changed) status.textContent = `${missing}, so this is a ${outcome} one.`;
      }
    }
    wanted = tracesOf(question.value)[outcome];
    stage.setAttribute("aria-busy", "true");
    const script = Object.assign(document.createElement("script"), { src: `${folder}/${wanted}.js` });
    script.onload = () => script.remove();
    script.onerror = () => (status.textContent = "This trace could not be loaded.");
    document.head.append(script);
  }

  menus.addEventListener("change", ({ target }) => {
    if (target === model) listQuestions(question.value);
    show(target.name);
  });

  // It opens on the model with the most to show, at a wrong trace.
  const counts = models.map((each) => outcomesOf(each).length);
  model.replaceChildren(...models.map((each, place) => new Option(each.name, place)));
  model.value = counts.indexOf(Math.max(...counts));
  listQuestions();
  (buttons.find((button) => button.value === "wrong") ?? buttons[0]).checked = true;
  show("outcome");
  status.textContent = "";
});

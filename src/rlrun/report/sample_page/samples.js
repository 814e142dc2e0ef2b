const data = JSON.parse(document.getElementById("data").textContent);
const [split, step, order, search, failed, back, count, more] =
  ["split", "step", "order", "search", "failed", "back", "count", "more"].map((id) => document.getElementById(id));
const PAGE = 20;
let followed = null;
let shown = PAGE;

// Everything that a model or a user wrote goes in as a text node.
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

const figure = (value) => String(Number(Number(value).toPrecision(4)));
const mean = (group) => group.samples.reduce((sum, sample) => sum + Number(sample.score), 0) / group.samples.length;
const isSamePrompt = (one, other) => ["source", "group", "prompt"].every((name) => one[name] === other[name]);

function card(sample, centre) {
  const score = Number(sample.score);
  const details = [`${sample.tokens} token${sample.tokens === 1 ? "" : "s"}`];
  if (sample.finish !== "stop") details.push({ length: "cut off", turns: "out of turns" }[sample.finish] || sample.finish);
  for (const [name, value] of Object.entries(sample.parts)) details.push(`${name} ${figure(value)}`);
  const side = score > centre + 1e-9 ? "above" : score < centre - 1e-9 ? "below" : "";
  const made = element("article", side, element("strong", "", figure(score)), element("span", "muted", details.join(" · ")));
  if (sample.failure) made.append(element("p", "failure", `The reward ${sample.failure}`));
  for (const { role, content } of sample.messages || [{ role: "assistant", content: sample.response }]) {
    if (role !== "assistant") made.append(element("pre", "observation", content));
    else made.append(content ? element("pre", "response", content) : element("p", "muted", "(empty)"));
  }
  return made;
}

function section(group) {
  const made = element("section", "", element("h2", "", `Step ${group.step}, group ${group.group}`));
  made.append(element("span", "muted", `${group.source} · mean score ${figure(mean(group))}`));
  if (split.value === "eval" && !followed) {
    const follow = element("button", "follow", "Follow this prompt");
    follow.onclick = () => change(() => (followed = group));
    made.append(follow);
  }
  made.append(element("pre", "prompt", group.prompt));
  if (group.answer !== null) {
    const answer = typeof group.answer === "string" ? group.answer : JSON.stringify(group.answer);
    made.append(element("pre", "muted", `Answer: ${answer}`));
  }
  const samples = order.value === "log" ? group.samples : sorted(group.samples, (sample) => Number(sample.score));
  made.append(element("div", "samples", ...samples.map((sample) => card(sample, mean(group)))));
  return made;
}

function sorted(items, scoreOf) {
  const sign = order.value === "best" ? -1 : 1;
  return [...items].sort((one, other) => sign * (scoreOf(one) - scoreOf(other)));
}

function isWanted(group) {
  if (followed) return isSamePrompt(group, followed);
  const text = search.value.toLowerCase();
  const said = (sample) => [sample.response, sample.failure || "", ...(sample.messages || []).map((one) => one.content)];
  const texts = () => [group.prompt, ...group.samples.flatMap(said)];
  return (
    (step.value === "all" || group.step === Number(step.value)) &&
    (!failed.checked || group.samples.some((sample) => sample.failure)) &&
    (!text || texts().some((one) => one.toLowerCase().includes(text)))
  );
}

function draw() {
  let groups = (data.groups[split.value] || []).filter(isWanted);
  if (order.value !== "log" && !followed) groups = sorted(groups, mean);
  document.querySelector("main").replaceChildren(...groups.slice(0, followed ? undefined : shown).map(section));
  count.textContent = `${groups.length} group${groups.length === 1 ? "" : "s"}`;
  more.hidden = Boolean(followed) || groups.length <= shown;
  back.hidden = !followed;
  step.disabled = search.disabled = failed.disabled = Boolean(followed);
}

function change(act = () => {}) {
  act();
  shown = PAGE;
  draw();
  window.scrollTo(0, 0);
}

function listSteps() {
  const steps = [...new Set((data.groups[split.value] || []).map((group) => group.step))];
  step.replaceChildren(new Option("all", "all"), ...steps.map((number) => new Option(number, number)));
  step.selectedIndex = steps.length;
  followed = null;
}

document.title = document.querySelector("h1").textContent = `Samples of ${data.title}`;
document.getElementById("notes").append(
  ...data.warnings.map((text) => element("p", "warning", text)),
  ...data.notes.map((text) => element("p", "muted", text)),
);
for (const name of Object.keys(data.groups)) split.append(new Option(name === "eval" ? "held-out prompts" : "training", name));
split.onchange = () => change(listSteps);
step.onchange = order.onchange = failed.onchange = search.oninput = () => change();
back.onclick = () => change(() => (followed = null));
more.onclick = () => { shown += PAGE; draw(); };
document.getElementById("controls").onsubmit = (event) => event.preventDefault();
listSteps();
draw();

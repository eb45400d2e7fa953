//! From a spec to a program, refusing whatever is sure to fail.

use std::{collections::BTreeSet, sync::LazyLock, time::Duration};

use serde_json::Value;

use super::{
    known::{Known, outside_comments},
    template::sole_slot,
    *,
};
use crate::{
    api::{Kind, Violation, validate::violations_of},
    model::Schedule,
};

const MOST_STEPS: usize = 200;
const DEEPEST: usize = 8;
const DEFAULT_AT_ONCE: usize = 4;
const DEFAULT_RETRY_DELAY: Duration = Duration::from_secs(5);

static STEP_SCHEMA: LazyLock<Value> =
    LazyLock::new(|| Kind::LogicRiver.schema()["properties"]["spec"]["properties"]["steps"]["items"].take());

pub type Checked<T> = Result<T, Violation>;

pub fn refuse<T>(field: impl Into<String>, message: impl Into<String>) -> Checked<T> {
    Err(Violation { field: field.into(), message: message.into() })
}

#[derive(Clone, Copy)]
struct Nesting {
    depth: usize,
    turns: usize,
}

#[derive(Default)]
struct Compiler {
    names: BTreeSet<String>,
}

impl LogicRiverSpec {
    pub fn compile(&self) -> Checked<Program> {
        let schedule = self.schedule.as_ref().map(|text| Schedule::parse(text, self.time_zone.as_deref()));
        let schedule = schedule.transpose().or_else(|why| refuse("spec.schedule", why))?;
        let (variables, mut known) = (self.variables.clone().unwrap_or_default(), Known::default());
        for (name, value) in &variables {
            known.set(name, &format!("spec.variables.{name}"))?;
            known.variables.insert(name.clone(), value.as_array().map(Vec::len));
        }
        let (mut compiler, outermost) = (Compiler::default(), Nesting { depth: 1, turns: 1 });
        let compile = |(index, step)| compiler.step(step, &format!("spec.steps[{index}]"), outermost, &mut known);
        Ok(Program { schedule, variables, steps: self.steps.iter().enumerate().map(compile).collect::<Checked<_>>()? })
    }
}

impl Compiler {
    fn steps(&mut self, written: &[Value], at: &str, nesting: Nesting, known: &mut Known) -> Checked<Vec<Step>> {
        let compile = |(index, step)| self.nested(step, &format!("{at}.steps[{index}]"), nesting, known);
        written.iter().enumerate().map(compile).collect()
    }

    fn nested(&mut self, written: &Value, at: &str, nesting: Nesting, known: &mut Known) -> Checked<Step> {
        if nesting.depth >= DEEPEST {
            return refuse(at, format!("steps nest at most {DEEPEST} deep. Move some of them outwards."));
        }
        violations_of(&STEP_SCHEMA, written, at).into_iter().next().map_or(Ok(()), Err)?;
        let spec = serde_json::from_value(written.clone()).or_else(|error| refuse(at, error.to_string()))?;
        self.step(&spec, at, Nesting { depth: nesting.depth + 1, ..nesting }, known)
    }

    fn step(&mut self, spec: &StepSpec, at: &str, nesting: Nesting, known: &mut Known) -> Checked<Step> {
        if !self.names.insert(spec.name.clone()) {
            return refuse(format!("{at}.name"), format!("another step is named {} too. Rename one.", spec.name));
        }
        if self.names.len() > MOST_STEPS {
            return refuse(at, format!("a LogicRiver has at most {MOST_STEPS} steps. Use a loop, or split it."));
        }
        let duration = |field: &str, text: &Option<String>| {
            let parsed = text.as_deref().map(humantime::parse_duration).transpose();
            parsed.or_else(|error| refuse(format!("{at}.{field}"), error.to_string()))
        };
        Ok(Step {
            name: spec.name.clone(),
            timeout: duration("timeout", &spec.timeout)?.filter(|timeout| !timeout.is_zero()),
            retries: spec.retries.unwrap_or_default().unsigned_abs(),
            retry_delay: duration("retryDelay", &spec.retry_delay)?.unwrap_or(DEFAULT_RETRY_DELAY),
            work: self.work(spec, at, nesting, known)?,
        })
    }

    fn work(&mut self, spec: &StepSpec, at: &str, nesting: Nesting, known: &mut Known) -> Checked<Work> {
        let StepSpec { name, sql, python, river, sequence, parallel, each, condition, into, .. } = spec;
        if into.is_some() && sql.is_none() && python.is_none() {
            return refuse(format!("{at}.into"), "only a step with sql or python has rows to put anywhere");
        }
        let destination = |known: &mut Known| {
            into.as_ref().map(|into| known.destination(name, into, &format!("{at}.into"))).transpose()
        };
        Ok(match (sql, python, river, sequence, parallel, each, condition) {
            (Some(sql), None, None, None, None, None, None) => {
                known.expect_all(&outside_comments(sql), &format!("{at}.sql"))?;
                Work::Task(Task::Sql(sql.clone(), destination(known)?).into())
            }
            (None, Some(python), None, None, None, None, None) => {
                known.script(python, &format!("{at}.python"))?;
                Work::Task(Task::Python(python.clone(), destination(known)?).into())
            }
            (None, None, Some(river), None, None, None, None) => Work::Task(Task::River(river.name.clone()).into()),
            (None, None, None, Some(it), None, None, None) => {
                Work::Sequence(self.steps(&it.steps, &format!("{at}.sequence"), nesting, known)?)
            }
            (None, None, None, None, Some(it), None, None) => self.parallel(it, at, nesting, known)?,
            (None, None, None, None, None, Some(it), None) => self.each(it, &format!("{at}.loop"), nesting, known)?,
            (None, None, None, None, None, None, Some(it)) => self.condition(it, at, nesting, known)?,
            _ => return refuse(at, ONE_KIND),
        })
    }

    fn parallel(&mut self, spec: &Parallel, at: &str, nesting: Nesting, known: &mut Known) -> Checked<Work> {
        let (before, mut steps) = (known.clone(), Vec::new());
        for (index, step) in spec.steps.iter().enumerate() {
            let mut own = before.clone();
            steps.push(self.nested(step, &format!("{at}.parallel.steps[{index}]"), nesting, &mut own)?);
            known.join(own);
        }
        let at_once = spec.max_parallel.map_or(DEFAULT_AT_ONCE, |most| most.max(1).unsigned_abs() as usize);
        Ok(Work::Parallel { steps, at_once })
    }

    fn each(&mut self, spec: &Loop, at: &str, nesting: Nesting, known: &mut Known) -> Checked<Work> {
        let (over_at, item) = (format!("{at}.over"), spec.item.clone());
        let Some(over) = sole_slot(&spec.over).or_else(|| sole_slot(&format!("{{{{{}}}}}", spec.over))) else {
            return refuse(over_at, "must be the name of a variable");
        };
        known.expect(&over, &over_at)?;
        let length = known.variables.get(&over.variable).copied().flatten();
        let turns = nesting.turns.saturating_mul(length.unwrap_or(1));
        if turns > MOST_TURNS {
            return refuse(over_at, format!("its steps would run {turns} times, and the most is {MOST_TURNS}."));
        }
        let mut within = known.clone();
        within.set(&item, &format!("{at}.as"))?;
        let steps = self.steps(&spec.steps, at, Nesting { turns, ..nesting }, &mut within)?;
        within.variables.remove(&item);
        known.join(within);
        Ok(Work::Loop { over, item, steps })
    }

    fn condition(&mut self, spec: &ConditionSpec, at: &str, nesting: Nesting, known: &mut Known) -> Checked<Work> {
        let guarded = spec.branches.iter().enumerate();
        let guarded =
            guarded.map(|(index, it)| (format!("{at}.condition.branches[{index}]"), Some(&it.when), &it.then));
        let otherwise = spec.otherwise.iter().map(|then| (format!("{at}.condition.else"), None, then));
        let (before, mut branches) = (known.clone(), Vec::new());
        for (at, when, then) in guarded.chain(otherwise) {
            if let Some(when) = when {
                before.comparison(when, &format!("{at}.when"))?;
            }
            let mut own = before.clone();
            let steps = self.steps(then.steps.as_deref().unwrap_or_default(), &at, nesting, &mut own)?;
            branches.push(Branch { when: when.cloned(), steps, ending: then.action });
            known.join(own);
        }
        Ok(Work::Condition(branches))
    }
}

//! The order of steps: containers, time-outs and retries.

use std::time::Duration;

use futures::{FutureExt, StreamExt, future::LocalBoxFuture, stream};
use tokio::{sync::Semaphore, time::Instant};

use super::{
    Host, Journal, Plan, compare, failed,
    sql::Receipt,
    task::Try,
    tree::{Tree, end_of},
    variable::{Scope, Variable},
};
use crate::{
    api::{
        logic::{Branch, Ending, MOST_TURNS, Step, Task, Work, template::Slot},
        short_hash,
    },
    model::{Error, testing::crash_point},
};

/// Over all parallel containers together. Each task holds a connection.
const MOST_TASKS: usize = 16;

/// Why no further step runs.
pub enum Halt {
    Stopped(String),
    Failed(String, Error),
    /// The journal is out of reach or another's, so the run stays unfinished.
    CutOff(Error),
}

type Walked<T = ()> = Result<T, Halt>;

/// What the containers around a step impose on it.
#[derive(Clone, Default)]
struct Frame {
    /// The number of the turn and a digest of the item, for each loop.
    turns: Vec<(usize, String)>,
    /// The product of those loops' sizes.
    breadth: Option<usize>,
    deadline: Option<Deadline>,
}

#[derive(Clone)]
pub struct Deadline {
    pub at: Instant,
    step: String,
    timeout: Duration,
}

impl Deadline {
    pub fn missed(&self) -> Error {
        let cause = format!("Step {} timed out after {}", self.step, humantime::format_duration(self.timeout));
        failed(cause, "Raise its timeout, or give it less to do.")
    }
}

impl Frame {
    /// Names one turn of a step. It has the items in it, so that a list edited meanwhile loses no turn.
    fn key(&self, step: &Step) -> String {
        let numbers: String = self.turns.iter().map(|(number, _)| format!(".{number}")).collect();
        let items: String = self.turns.iter().map(|(_, item)| item.as_str()).collect();
        if items.is_empty() { step.name.clone() } else { format!("{}{numbers}.{}", step.name, short_hash(&items)) }
    }

    fn label(&self, step: &Step) -> String {
        let numbers: Vec<_> = self.turns.iter().map(|(number, _)| number.to_string()).collect();
        if numbers.is_empty() { step.name.clone() } else { format!("{} (item {})", step.name, numbers.join(".")) }
    }

    fn fail(&self, step: &Step, error: Error) -> Halt {
        Halt::Failed(self.label(step), error)
    }

    fn within(&self, step: &Step) -> Self {
        let own = step.timeout.and_then(|timeout| {
            Some(Deadline { at: Instant::now().checked_add(timeout)?, step: step.name.clone(), timeout })
        });
        Self { deadline: own.into_iter().chain(self.deadline.clone()).min_by_key(|it| it.at), ..self.clone() }
    }
}

pub struct Walk<'a> {
    plan: &'a Plan,
    host: &'a dyn Host,
    journal: &'a Journal,
    tree: &'a Tree<'a>,
    identity: &'a str,
    run: i64,
    room: Semaphore,
}

impl<'a> Walk<'a> {
    pub fn new(
        plan: &'a Plan,
        host: &'a dyn Host,
        journal: &'a Journal,
        tree: &'a Tree<'a>,
        identity: &'a str,
        run: i64,
    ) -> Self {
        Self { plan, host, journal, tree, identity, run, room: Semaphore::new(MOST_TASKS) }
    }

    pub async fn all(self, mut scope: Scope) -> Walked {
        self.in_order(&self.plan.program.steps, &Frame::default(), &mut scope).await
    }

    async fn in_order(&self, steps: &[Step], frame: &Frame, scope: &mut Scope) -> Walked {
        for step in steps {
            self.step(step, frame, scope).await?;
        }
        Ok(())
    }

    fn step<'b>(&'b self, step: &'b Step, frame: &'b Frame, scope: &'b mut Scope) -> LocalBoxFuture<'b, Walked> {
        let tries = async move {
            let (began, name) = (Instant::now(), step.name.as_str());
            for retries_left in (0..=step.retries).rev() {
                self.tree.begin(name);
                let mut own = scope.clone();
                let outcome = self.work(step, frame, &mut own).await;
                let seconds = began.elapsed().as_secs_f64();
                let Err(Halt::Failed(label, error)) = &outcome else {
                    if !matches!(outcome, Err(Halt::CutOff(_))) {
                        self.tree.succeed(name, &frame.key(step), seconds, None);
                    }
                    *scope = own;
                    return outcome;
                };
                if *label == frame.label(step) {
                    self.tree.note(name, &error.to_string());
                }
                let has_time = |deadline: &Deadline| step.retry_delay < deadline.at.duration_since(Instant::now());
                if retries_left == 0 || !frame.deadline.as_ref().is_none_or(has_time) {
                    self.tree.fail(name, seconds);
                    return outcome;
                }
                tracing::warn!("Step {label} failed, and {name} is tried again: {error}");
                self.tree.retry(name);
                tokio::time::sleep(step.retry_delay).await;
            }
            Ok(())
        };
        tries.boxed_local()
    }

    async fn work(&self, step: &Step, frame: &Frame, scope: &mut Scope) -> Walked {
        let within = &frame.within(step);
        match &step.work {
            Work::Task(task) => self.task(step, task, frame, scope).await,
            Work::Sequence(steps) => self.in_order(steps, within, scope).await,
            Work::Parallel { steps, at_once } => self.side_by_side(steps, *at_once, within, scope).await,
            Work::Loop { over, item, steps } => self.each(step, (over, item), steps, within, scope).await,
            Work::Condition(branches) => self.choose(step, branches, within, scope).await,
        }
    }

    /// None of the steps depends on another, so all run to their end whatever becomes of one.
    async fn side_by_side(&self, steps: &[Step], at_once: usize, frame: &Frame, scope: &mut Scope) -> Walked {
        let before = &scope.clone();
        let branches = steps.iter().enumerate().map(|(index, step)| async move {
            let mut own = before.clone();
            let outcome = self.step(step, frame, &mut own).await;
            (index, own.changes_since(before), outcome)
        });
        let mut ended: Vec<_> = stream::iter(branches).buffer_unordered(at_once).collect().await;
        // In the order of the spec, so that a resumed run gets the same variables.
        ended.sort_by_key(|(index, ..)| *index);
        let mut halts = Vec::new();
        for (_, changes, outcome) in ended {
            scope.extend(changes);
            halts.extend(outcome.err());
        }
        let gravest = halts.into_iter().min_by_key(|halt| match halt {
            Halt::CutOff(_) => 0,
            Halt::Failed(..) => 1,
            Halt::Stopped(_) => 2,
        });
        gravest.map_or(Ok(()), Err)
    }

    async fn each(
        &self,
        step: &Step,
        (over, item): (&Slot, &str),
        steps: &[Step],
        frame: &Frame,
        scope: &mut Scope,
    ) -> Walked {
        let list = scope.get(over).map_err(|error| frame.fail(step, error))?;
        let breadth = frame.breadth.unwrap_or(1) * list.items().len();
        if breadth > MOST_TURNS {
            let cause = format!("Its steps would run {breadth} times, and the most is {MOST_TURNS}");
            return Err(frame.fail(step, failed(cause, "Do the work in one statement, or loop over fewer items.")));
        }
        let hidden = scope.variables.remove(item);
        for (number, value) in (1..).zip(list.items()) {
            let mut turn = Frame { breadth: Some(breadth), ..frame.clone() };
            turn.turns.push((number, short_hash(&value.json())));
            scope.set(item, Variable::clone(value));
            self.in_order(steps, &turn, scope).await?;
        }
        scope.variables.remove(item);
        scope.variables.extend(hidden.map(|value| (item.to_owned(), value)));
        Ok(())
    }

    async fn choose(&self, step: &Step, branches: &[Branch], frame: &Frame, scope: &mut Scope) -> Walked {
        for (number, branch) in (1..).zip(branches) {
            let holds = branch.when.as_ref().map_or(Ok(true), |when| compare::holds(when, scope));
            if holds.map_err(|error| frame.fail(step, error))? {
                let taken = if branch.when.is_some() { format!("branch {number}") } else { "else".into() };
                self.tree.note(&step.name, &format!("Took {taken}."));
                self.in_order(&branch.steps, frame, scope).await?;
                return match branch.ending {
                    None => Ok(()),
                    Some(Ending::Stop) => Err(Halt::Stopped(frame.label(step))),
                    Some(Ending::Fail) => {
                        let cause = format!("It took {taken}, whose action is Fail");
                        Err(frame.fail(step, failed(cause, "Look at the values that it compares.")))
                    }
                };
            }
        }
        self.tree.note(&step.name, "No branch holds.");
        Ok(())
    }

    async fn task(&self, step: &Step, task: &Task, frame: &Frame, scope: &mut Scope) -> Walked {
        let (key, label) = (frame.key(step), frame.label(step));
        let finished = match self.journal.finished(self.run, &key).await.map_err(Halt::CutOff)? {
            Some(finished) => finished,
            None => {
                let _room = self.room.acquire().await;
                self.journal.expect_ownership().await.map_err(Halt::CutOff)?;
                let (began, Plan { id, .. }) = (Instant::now(), self.plan);
                let receipt =
                    Receipt { logic_river: format!("{id}/{}", self.identity), run: self.run, step: key.clone() };
                let attempt = Try::new(self.plan, self.host, &step.name, receipt, scope);
                let (outcome, output) = attempt.run(task, frame.within(step).deadline).await;
                if let Some(output) = &output {
                    self.tree.show_output(&step.name, output);
                    self.journal.set_output(self.run, &key, output).await.map_err(Halt::CutOff)?;
                }
                let mut finished = outcome.map_err(|error| frame.fail(step, error))?;
                finished.seconds = began.elapsed().as_secs_f64();
                finished.output = end_of(&output.unwrap_or_default()).into();
                crash_point("logic.committed");
                self.journal.set_finished(self.run, &key, &finished).await.map_err(Halt::CutOff)?;
                tracing::info!(rows = finished.rows, "Step {label} succeeded in {:.1} s.", finished.seconds);
                finished
            }
        };
        self.tree.show_output(&step.name, &finished.output);
        self.tree.succeed(&step.name, &key, finished.seconds, finished.rows);
        scope.extend(finished.changes);
        Ok(())
    }
}

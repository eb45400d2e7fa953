//! Runs a program's steps: sequences, parallel steps, loops and conditions, with their timeouts and retries.

use std::time::Duration;

use futures::{FutureExt, StreamExt, future::LocalBoxFuture, stream};
use tokio::{sync::Semaphore, time::Instant};

use super::{
    Host, RunPlan, RunStore, compare,
    progress::{Progress, output_tail},
    run_store::TaskResult,
    sql::Receipt,
    step_failed,
    task::TaskAttempt,
    variable::{Scope, Variable},
};
use crate::{
    api::{
        logic::{Branch, BranchAction, MAX_ITERATIONS, Step, StepBody, Task, template::Placeholder},
        short_hash,
    },
    model::{Error, testing::crash_point},
};

/// The limit applies to all parallel containers together, because each task holds a connection.
const MAX_CONCURRENT_TASKS: usize = 16;

/// The reason why no further step runs.
pub enum Halt {
    /// The condition with this label took a branch whose action is `Stop`.
    Stopped(String),
    /// The step with this label failed.
    Failed(String, Error),
    /// The File Zone is unreachable, or another process has taken the run over. The run stays unfinished.
    Interrupted(Error),
}

type StepResult<T = ()> = Result<T, Halt>;

/// The loops and the deadline that a step inherits from the containers around it.
#[derive(Clone, Default)]
struct Frame {
    /// The current iteration of each enclosing loop, outermost first.
    iterations: Vec<Iteration>,
    /// The product of the sizes of those loops.
    total_iterations: Option<usize>,
    deadline: Option<Deadline>,
}

#[derive(Clone)]
struct Iteration {
    /// Counts from 1.
    number: usize,
    item_hash: String,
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
        step_failed(cause, "Increase its timeout, or split its work into smaller steps.")
    }
}

impl Frame {
    /// Identifies one execution of a step, in the File Zone and in its receipt. The key includes a hash of the loop
    /// items, so that a resumed run does not skip an item if the list was edited in the meantime.
    fn key(&self, step: &Step) -> String {
        let numbers: String = self.iterations.iter().map(|iteration| format!(".{}", iteration.number)).collect();
        let items: String = self.iterations.iter().map(|iteration| iteration.item_hash.as_str()).collect();
        if items.is_empty() { step.name.clone() } else { format!("{}{numbers}.{}", step.name, short_hash(&items)) }
    }

    /// Names one execution of a step in messages.
    fn label(&self, step: &Step) -> String {
        let numbers: Vec<_> = self.iterations.iter().map(|iteration| iteration.number.to_string()).collect();
        if numbers.is_empty() { step.name.clone() } else { format!("{} (item {})", step.name, numbers.join(".")) }
    }

    fn fail(&self, step: &Step, error: Error) -> Halt {
        Halt::Failed(self.label(step), error)
    }

    /// Returns the frame inside `step`, whose deadline is the earlier of the step's own and the inherited one.
    fn within(&self, step: &Step) -> Self {
        let own = step.timeout.and_then(|timeout| {
            Some(Deadline { at: Instant::now().checked_add(timeout)?, step: step.name.clone(), timeout })
        });
        Self { deadline: own.into_iter().chain(self.deadline.clone()).min_by_key(|it| it.at), ..self.clone() }
    }
}

pub struct Interpreter<'a> {
    plan: &'a RunPlan,
    host: &'a dyn Host,
    run_store: &'a RunStore,
    progress: &'a Progress<'a>,
    identity: &'a str,
    run: i64,
    task_permits: Semaphore,
}

impl<'a> Interpreter<'a> {
    pub fn new(
        plan: &'a RunPlan,
        host: &'a dyn Host,
        run_store: &'a RunStore,
        progress: &'a Progress<'a>,
        identity: &'a str,
        run: i64,
    ) -> Self {
        Self { plan, host, run_store, progress, identity, run, task_permits: Semaphore::new(MAX_CONCURRENT_TASKS) }
    }

    pub async fn run_program(self, mut scope: Scope) -> StepResult {
        self.run_sequence(&self.plan.program.steps, &Frame::default(), &mut scope).await
    }

    async fn run_sequence(&self, steps: &[Step], frame: &Frame, scope: &mut Scope) -> StepResult {
        for step in steps {
            self.run_step(step, frame, scope).await?;
        }
        Ok(())
    }

    /// Boxes the future, because containers make it recursive.
    fn run_step<'b>(
        &'b self,
        step: &'b Step,
        frame: &'b Frame,
        scope: &'b mut Scope,
    ) -> LocalBoxFuture<'b, StepResult> {
        self.run_with_retries(step, frame, scope).boxed_local()
    }

    async fn run_with_retries(&self, step: &Step, frame: &Frame, scope: &mut Scope) -> StepResult {
        let began = Instant::now();
        let name = step.name.as_str();
        for retries_left in (0..=step.retries).rev() {
            self.progress.begin(name);
            // A failed attempt must not leave its variables behind.
            let mut attempt_scope = scope.clone();
            let outcome = self.run_attempt(step, frame, &mut attempt_scope).await;
            let seconds = began.elapsed().as_secs_f64();
            let Err(Halt::Failed(label, error)) = &outcome else {
                if !matches!(outcome, Err(Halt::Interrupted(_))) {
                    self.progress.succeed(name, &frame.key(step), seconds, None);
                }
                *scope = attempt_scope;
                return outcome;
            };
            if *label == frame.label(step) {
                self.progress.set_message(name, &error.to_string());
            }
            let has_time = |deadline: &Deadline| step.retry_delay < deadline.at.duration_since(Instant::now());
            if retries_left == 0 || !frame.deadline.as_ref().is_none_or(has_time) {
                self.progress.fail(name, seconds);
                return outcome;
            }
            tracing::warn!("Retrying step {name}, because step {label} failed: {error}");
            self.progress.retry(name);
            tokio::time::sleep(step.retry_delay).await;
        }
        Ok(())
    }

    async fn run_attempt(&self, step: &Step, frame: &Frame, scope: &mut Scope) -> StepResult {
        let within = &frame.within(step);
        match &step.body {
            StepBody::Task(task) => self.run_task(step, task, frame, scope).await,
            StepBody::Sequence(steps) => self.run_sequence(steps, within, scope).await,
            StepBody::Parallel { steps, max_parallel } => self.run_parallel(steps, *max_parallel, within, scope).await,
            StepBody::Loop { over, item, steps } => self.run_loop(step, over, item, steps, within, scope).await,
            StepBody::Condition(branches) => self.run_condition(step, branches, within, scope).await,
        }
    }

    /// The steps do not depend on each other, so all of them run to their end even if one fails.
    async fn run_parallel(&self, steps: &[Step], max_parallel: usize, frame: &Frame, scope: &mut Scope) -> StepResult {
        let before = &scope.clone();
        let branches = steps.iter().enumerate().map(|(index, step)| async move {
            let mut step_scope = before.clone();
            let outcome = self.run_step(step, frame, &mut step_scope).await;
            (index, step_scope.changes_since(before), outcome)
        });
        let mut ended: Vec<_> = stream::iter(branches).buffer_unordered(max_parallel).collect().await;
        // Merge the variables in the order of the spec, so that a resumed run gets the same values.
        ended.sort_by_key(|(index, ..)| *index);
        let mut halts = Vec::new();
        for (_, changes, outcome) in ended {
            scope.extend(changes);
            halts.extend(outcome.err());
        }
        let most_severe = halts.into_iter().min_by_key(|halt| match halt {
            Halt::Interrupted(_) => 0,
            Halt::Failed(..) => 1,
            Halt::Stopped(_) => 2,
        });
        most_severe.map_or(Ok(()), Err)
    }

    async fn run_loop(
        &self,
        step: &Step,
        over: &Placeholder,
        item: &str,
        steps: &[Step],
        frame: &Frame,
        scope: &mut Scope,
    ) -> StepResult {
        let list = scope.get(over).map_err(|error| frame.fail(step, error))?;
        let total = frame.total_iterations.unwrap_or(1) * list.items().len();
        if total > MAX_ITERATIONS {
            let cause = format!("The steps in this loop would run {total} times, and the limit is {MAX_ITERATIONS}");
            return Err(frame.fail(step, step_failed(cause, "Do the work in one statement, or loop over fewer items.")));
        }
        let shadowed = scope.variables.remove(item);
        for (number, value) in (1..).zip(list.items()) {
            let mut inner = Frame { total_iterations: Some(total), ..frame.clone() };
            inner.iterations.push(Iteration { number, item_hash: short_hash(&value.json()) });
            scope.set(item, Variable::clone(value));
            self.run_sequence(steps, &inner, scope).await?;
        }
        scope.variables.remove(item);
        if let Some(value) = shadowed {
            scope.variables.insert(item.to_owned(), value);
        }
        Ok(())
    }

    async fn run_condition(&self, step: &Step, branches: &[Branch], frame: &Frame, scope: &mut Scope) -> StepResult {
        for (number, branch) in (1..).zip(branches) {
            let holds = branch.when.as_ref().map_or(Ok(true), |when| compare::holds(when, scope));
            if holds.map_err(|error| frame.fail(step, error))? {
                let taken = if branch.when.is_some() { format!("branch {number}") } else { "else".into() };
                self.progress.set_message(&step.name, &format!("Took {taken}."));
                self.run_sequence(&branch.steps, frame, scope).await?;
                return match branch.action {
                    None => Ok(()),
                    Some(BranchAction::Stop) => Err(Halt::Stopped(frame.label(step))),
                    Some(BranchAction::Fail) => {
                        let cause = format!("The condition took {taken}, whose action is Fail");
                        Err(frame.fail(step, step_failed(cause, "Check the values that it compares.")))
                    }
                };
            }
        }
        self.progress.set_message(&step.name, "No branch matched.");
        Ok(())
    }

    /// Executes the task, or replays its stored result if it has already finished in this run.
    async fn run_task(&self, step: &Step, task: &Task, frame: &Frame, scope: &mut Scope) -> StepResult {
        let key = frame.key(step);
        let result = match self.run_store.task_result(self.run, &key).await.map_err(Halt::Interrupted)? {
            Some(result) => result,
            None => self.execute_task(step, task, &key, frame, scope).await?,
        };
        self.progress.set_output(&step.name, &result.output);
        self.progress.succeed(&step.name, &key, result.seconds, result.rows);
        scope.extend(result.changes);
        Ok(())
    }

    async fn execute_task(
        &self,
        step: &Step,
        task: &Task,
        key: &str,
        frame: &Frame,
        scope: &Scope,
    ) -> StepResult<TaskResult> {
        let _permit = self.task_permits.acquire().await;
        self.run_store.check_ownership().await.map_err(Halt::Interrupted)?;
        let began = Instant::now();
        let logic_river = format!("{}/{}", self.plan.id, self.identity);
        let receipt = Receipt { logic_river, run: self.run, step: key.to_owned() };
        let attempt = TaskAttempt::new(self.plan, self.host, &step.name, receipt, scope);
        let (outcome, output) = attempt.run(task, frame.within(step).deadline).await;
        if let Some(output) = &output {
            self.progress.set_output(&step.name, output);
            self.run_store.set_output(self.run, key, output).await.map_err(Halt::Interrupted)?;
        }
        let mut result = outcome.map_err(|error| frame.fail(step, error))?;
        result.seconds = began.elapsed().as_secs_f64();
        result.output = output_tail(&output.unwrap_or_default()).into();
        crash_point("logic.committed");
        self.run_store.set_task_result(self.run, key, &result).await.map_err(Halt::Interrupted)?;
        tracing::info!(rows = result.rows, "Step {} succeeded in {:.1} s.", frame.label(step), result.seconds);
        Ok(result)
    }
}

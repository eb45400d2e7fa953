//! Resolves a LogicRiver's spec into a plan, and runs it in a pod or in a local process.

mod local;
mod pod;
mod schedule;

use std::collections::BTreeMap;

use kube::ResourceExt;
pub use local::LocalLogicRiver;
pub use pod::run_in_pod;
use serde_json::{Value, json};

use super::resolve::Resolver;
use crate::{
    api::{
        Binding, ObjectName, Problem, RiverAction, RiverActionSpec, RunNow, SecretKey, TargetSpec, author_of,
        logic::{LogicRiver, PythonSpec},
    },
    logic::{self, RunPlan, step_failed},
    model::{ActionPhase, Result, Secret},
    storage,
};

impl Resolver<'_> {
    fn logic_plan(&self, logic: &LogicRiver, binding: &Binding) -> Result<RunPlan, Problem> {
        let program = logic.spec.compile()?;
        let connector = self.connector(&binding.spec)?;
        logic::check(&program, &connector).map_err(|error| Problem::from(&error))?;
        let store = storage::open(&self.zone(&binding.zone)?.location, &logic.folder());
        let environment = |(step, script): (&str, &PythonSpec)| Ok((step.to_owned(), self.environment(script)?));
        let environments: BTreeMap<_, _> = program.scripts().map(environment).collect::<Result<_, Problem>>()?;
        let mut secrets = environments.values().flat_map(BTreeMap::values).cloned().collect();
        Ok(RunPlan {
            id: logic.folder(),
            edition: logic.spec_hash(),
            author: author_of(logic),
            store: store.map_err(|error| Problem::from(&error))?,
            target: self.settings(&binding.spec, &mut secrets)?,
            program,
            connector,
            environments,
            secrets,
        })
    }

    fn environment(&self, script: &PythonSpec) -> Result<BTreeMap<String, Secret>, Problem> {
        let mut environment = BTreeMap::new();
        for source in script.env_from.iter().flatten() {
            let prefix = source.prefix.as_deref().unwrap_or_default();
            let keys = self.secrets.all_keys(&source.secret_ref.name)?;
            environment.extend(keys.into_iter().map(|(key, value)| (format!("{prefix}{key}"), value)));
        }
        Ok(environment)
    }

    /// Returns the Target's settings for `tailrace.target`, and adds every secret in them to `secrets`.
    fn settings(&self, target: &TargetSpec, secrets: &mut Vec<Secret>) -> Result<Value, Problem> {
        let connector = target.connector().map(|chosen| chosen.name).unwrap_or_default();
        let mut settings = self.resolve_secrets(json!(target)[connector].take(), secrets)?;
        let url = settings["url"].as_str().and_then(|url| url::Url::parse(url).ok());
        secrets.extend(url.as_ref().and_then(url::Url::password).map(Secret::new));
        settings["connector"] = json!(connector);
        Ok(settings)
    }

    /// Replaces each field `xFrom` with a field `x` that holds the Secret's value.
    fn resolve_secrets(&self, settings: Value, secrets: &mut Vec<Secret>) -> Result<Value, Problem> {
        let Value::Object(fields) = settings else { return Ok(settings) };
        let mut resolved = json!({});
        for (name, value) in fields.into_iter().filter(|(_, value)| !value.is_null()) {
            let mut reveal = |secret: Secret| {
                secrets.push(secret.clone());
                json!(secret.expose())
            };
            match (name.strip_suffix("From"), value["name"].as_str(), value["key"].as_str()) {
                (Some(plain), Some(name), Some(key)) => {
                    resolved[plain] = reveal(self.secrets.key(&SecretKey { name: name.into(), key: key.into() })?);
                }
                (Some(plain), Some(name), None) => {
                    resolved[plain] = self.secrets.all_keys(name)?.into_iter().map(|(k, v)| (k, reveal(v))).collect();
                }
                _ => resolved[&name] = self.resolve_secrets(value, secrets)?,
            }
        }
        Ok(resolved)
    }
}

/// Builds the RiverAction for a `river` step. Each attempt needs a new name, because an action name runs only once.
fn run_now_action(logic: &LogicRiver, river: &str) -> RiverAction {
    let name = format!("{:.40}-{}", logic.name_any().replace('.', "-"), uuid::Uuid::new_v4().simple());
    let river = Some(ObjectName { name: river.into() });
    RiverAction::new(&name, RiverActionSpec { river, run_now: Some(RunNow {}), ..RiverActionSpec::default() })
}

fn load_outcome(river: &str, phase: ActionPhase, message: &str) -> Result<()> {
    match phase {
        ActionPhase::Succeeded => Ok(()),
        _ => Err(step_failed(
            format!("River {river} was not loaded: {message}"),
            "Fix the River, and run the LogicRiver again.",
        )),
    }
}

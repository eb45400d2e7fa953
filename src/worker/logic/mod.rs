//! A LogicRiver at run time: its plan from the spec, and the two places where it runs.

mod local;
mod pod;
mod schedule;

use std::collections::BTreeMap;

use kube::ResourceExt;
pub use local::LocalLogic;
pub use pod::run_in_pod;
use serde_json::{Value, json};

use super::resolve::Resolver;
use crate::{
    api::{
        Binding, Named, Problem, RiverAction, RiverActionSpec, RunNow, SecretKey, TargetSpec, author_of,
        logic::{LogicRiver, Python},
    },
    logic::{self, Plan, failed},
    model::{ActionPhase, Result, Secret},
    storage,
};

impl Resolver<'_> {
    fn logic_plan(&self, logic: &LogicRiver, binding: &Binding) -> Result<Plan, Problem> {
        let program = logic.spec.compile()?;
        let connector = self.connector(&binding.spec)?;
        logic::check(&program, &connector).map_err(|error| Problem::from(&error))?;
        let store = storage::open(&self.zone(&binding.zone)?.location, &logic.folder());
        let environment = |(step, script): (&str, &Python)| Ok((step.to_owned(), self.environment(script)?));
        let environments: BTreeMap<_, _> = program.scripts().map(environment).collect::<Result<_, Problem>>()?;
        let mut secrets = environments.values().flat_map(BTreeMap::values).cloned().collect();
        Ok(Plan {
            id: logic.folder(),
            edition: logic.edition(),
            author: author_of(logic),
            store: store.map_err(|error| Problem::from(&error))?,
            target: self.settings(&binding.spec, &mut secrets)?,
            program,
            connector,
            environments,
            secrets,
        })
    }

    fn environment(&self, script: &Python) -> Result<BTreeMap<String, Secret>, Problem> {
        let mut environment = BTreeMap::new();
        for source in script.env_from.iter().flatten() {
            let prefix = source.prefix.as_deref().unwrap_or_default();
            let keys = self.secrets.all_keys(&source.secret_ref.name)?;
            environment.extend(keys.into_iter().map(|(key, value)| (format!("{prefix}{key}"), value)));
        }
        Ok(environment)
    }

    fn settings(&self, target: &TargetSpec, secrets: &mut Vec<Secret>) -> Result<Value, Problem> {
        let connector = target.connector().map(|chosen| chosen.name).unwrap_or_default();
        let mut settings = self.revealed(json!(target)[connector].take(), secrets)?;
        let url = settings["url"].as_str().and_then(|url| url::Url::parse(url).ok());
        secrets.extend(url.as_ref().and_then(url::Url::password).map(Secret::new));
        settings["connector"] = json!(connector);
        Ok(settings)
    }

    /// Each `xFrom` becomes `x`, with what its Secret holds.
    fn revealed(&self, settings: Value, secrets: &mut Vec<Secret>) -> Result<Value, Problem> {
        let Value::Object(fields) = settings else { return Ok(settings) };
        let mut revealed = json!({});
        for (name, value) in fields.into_iter().filter(|(_, value)| !value.is_null()) {
            let mut reveal = |secret: Secret| {
                secrets.push(secret.clone());
                json!(secret.expose())
            };
            match (name.strip_suffix("From"), value["name"].as_str(), value["key"].as_str()) {
                (Some(plain), Some(name), Some(key)) => {
                    revealed[plain] = reveal(self.secrets.key(&SecretKey { name: name.into(), key: key.into() })?);
                }
                (Some(plain), Some(name), None) => {
                    revealed[plain] = self.secrets.all_keys(name)?.into_iter().map(|(k, v)| (k, reveal(v))).collect();
                }
                _ => revealed[&name] = self.revealed(value, secrets)?,
            }
        }
        Ok(revealed)
    }
}

/// Each try has a name of its own, since a name is carried out only once.
fn load_now(logic: &LogicRiver, river: &str) -> RiverAction {
    let name = format!("{:.40}-{}", logic.name_any().replace('.', "-"), uuid::Uuid::new_v4().simple());
    let (river, run_now) = (Some(Named { name: river.into() }), Some(RunNow {}));
    RiverAction::new(&name, RiverActionSpec { river, run_now, ..RiverActionSpec::default() })
}

fn loaded(river: &str, phase: ActionPhase, message: &str) -> Result<()> {
    match phase {
        ActionPhase::Succeeded => Ok(()),
        _ => Err(failed(format!("River {river} was not loaded: {message}"), "Mend the River, and run again.")),
    }
}

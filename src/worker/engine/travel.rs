//! The two actions that go to a moment in the File Zone's history: changing position, and restoring.

use std::{collections::BTreeMap, sync::Arc};

use chrono::{DateTime, Utc};

use super::{
    Engine,
    actions::{Done, Subjects, Turn, count, is_named},
    same_database::check_apart,
};
use crate::{
    api::short_hash,
    capture::Capture,
    load::{Loader, Move},
    model::{
        Action, BackfillMode, Error, ErrorClass, Loading, PointInTime, Position, Reason, Result, Table, TableName,
        TablePattern,
    },
    zone::{GenerationHistory, GenerationState, HistoryView, ZoneState},
};

const MOST_NAMED: usize = 5;

impl Engine {
    pub(super) async fn change_position(
        &self,
        capture: &Capture,
        action: &Action,
        subjects: &Subjects,
        moment: PointInTime,
        turn: Option<Turn>,
    ) -> Result<Done> {
        let rest = turn.as_ref().is_none_or(|turn| turn.rest.is_none()).then(|| self.loader_control.pause());
        let _kept = capture.zone.keep_history().await;
        let past = look_back(capture, moment).await?;
        let mut logs = movable(&capture.zone.state(), subjects)?;
        // Moving again, after loading has gone on from there, would be going back.
        let by = crc32fast::hash(action.name.as_bytes());
        logs.retain(|log| log.reposition.by != Some(by));
        let lacks = |log: &GenerationState| {
            let table = log.table();
            // A snapshot's own rows carry its point, and going back must not take them out.
            let point = log
                .snapshot
                .as_ref()
                .map_or(Position(0), |snapshot| Position(snapshot.position.0 + u64::from(table.is_append_only())));
            let first = past.first_of(table.generation).max(point);
            (!(first..=past.end).contains(&past.position))
                .then(|| format!("{} from {first} to {}", table.name, past.end))
        };
        check_reach(&past, moment, logs.iter().filter_map(lacks).collect())?;

        let pen = self.loader_control.write_lock().await;
        let moves = self.loader(capture).reposition(&past, &logs, by).await?;
        let (mut details, mut reloads) = (Vec::new(), Vec::new());
        for (table, how) in logs.iter().map(GenerationState::table).zip(moves) {
            let what = match how {
                Move::Back => "its changes are loaded again".into(),
                Move::Forward(None) => "it has no changes to pass over".into(),
                Move::Forward(Some(from)) => {
                    format!("its changes from {from} on are passed over, so it differs from its source")
                }
                Move::Reload(why) => {
                    reloads.push((table.name.clone(), Some(table.generation)));
                    format!("it is copied again, because {why}")
                }
            };
            details.push(format!("{}: {what}", table.name));
        }
        self.unless_failing(capture.restart(&reloads, false)).await?;
        drop((pen, rest, turn));
        self.load_now(
            capture,
            &action.tables,
            format!("{} moved to {}.", count(subjects.len()), past.position),
            details,
        )
        .await
    }

    pub(super) async fn restore(
        &self,
        capture: &Capture,
        action: &Action,
        moment: PointInTime,
        schema: &str,
    ) -> Result<Done> {
        let mut plan = (*capture.plan()).clone();
        if capture.zone.state().tables.values().any(|log| log.table().target.schema.eq_ignore_ascii_case(schema)) {
            let cause = format!("The River loads into the schema {schema}");
            return Err(Error::new(Reason::InvalidSpec, cause, "Restore into another."));
        }
        plan.target.schema = Some(schema.into());
        check_apart(&plan, None).await?;

        let _kept = capture.zone.keep_history().await;
        let past = look_back(capture, moment).await?;
        let lives = restorable(&capture.zone.state(), &past, &action.tables, moment)?;
        let mut tables = restored(&lives, schema);
        for (table, _) in &mut tables {
            if let Some(now) = capture.zone.state().tables.get(&table.name) {
                Arc::make_mut(table).apply_hiding_rules_of(now.table())?;
            }
        }
        let loader = self.loader(capture).as_guest(short_hash(&format!("{} {}", plan.id, action.name)));
        if let Err(mut error) = loader.restore(&past, &tables).await {
            if error.class() == ErrorClass::NeedsFix {
                loader.abandon_snapshots().await?;
            }
            if error.reason == Reason::TableExists {
                error.remedy = "Restore into another schema, or drop that table.".into();
            }
            return Err(error);
        }
        let details = tables.iter().map(|(table, _)| format!("{}: {}", table.name, table.target)).collect();
        Ok(Done::with(format!("{} restored into {schema}, as of {}.", count(tables.len()), past.position), details))
    }

    pub(super) fn loader(&self, capture: &Capture) -> Loader {
        Loader::new(capture.plan(), capture.zone.clone(), &self.state, self.loader_control.clone())
    }
}

async fn look_back(capture: &Capture, moment: PointInTime) -> Result<HistoryView> {
    if matches!(moment, PointInTime::Time(time) if time > Utc::now()) {
        return Err(Error::new(
            Reason::OutOfReach,
            format!("{moment} is in the future"),
            "Give a time that has passed.",
        ));
    }
    capture.zone.history_at(moment).await
}

/// A table whose generation is no longer the one that the action found has been copied again since, and is left alone.
fn movable(state: &ZoneState, subjects: &Subjects) -> Result<Vec<GenerationState>> {
    let mut logs = Vec::new();
    for (name, generation) in subjects {
        let log = state.tables.get(name).filter(|log| log.tracked.is_active() && log.table().is_streamed());
        let remedy = "An LSN or a time is for tables in Log mode. A polled table takes a cursor.";
        let log = log.ok_or_else(|| Error::new(Reason::OutOfReach, format!("{name} is not streaming"), remedy))?;
        logs.extend((Some(log.table().generation) == *generation).then(|| log.clone()));
    }
    Ok(logs)
}

/// For each table, the generation that stood at the position. A pattern takes only the tables that were streamed then.
fn restorable<'a>(
    state: &ZoneState,
    past: &'a HistoryView,
    patterns: &[TablePattern],
    moment: PointInTime,
) -> Result<Vec<&'a GenerationHistory>> {
    let mut by_table = BTreeMap::<_, Vec<_>>::new();
    for life in past.generations.values() {
        by_table.entry(&life.table.name).or_default().push(life);
    }
    let (mut found, mut lacking, mut absent) = (Vec::new(), Vec::new(), Vec::new());
    for (name, log) in state.tables.iter().filter(|(name, _)| name.is_among(patterns)) {
        let lives = by_table.remove(name).unwrap_or_default();
        let spans: Vec<_> = lives.iter().filter_map(|life| Some((*life, past.span(life)?))).collect();
        if let Some((life, _)) = spans.iter().rfind(|(_, (first, last))| (first..=last).contains(&&past.position)) {
            found.push(*life);
            continue;
        }
        let was_out = match lives.iter().rfind(|life| life.began <= past.batch) {
            Some(life) => life.left && life.until < Some(past.position),
            None => {
                past.later.contains(name) || !log.table().is_streamed() || !log.tracked.is_active() && lives.is_empty()
            }
        };
        let spans: Vec<_> = spans.iter().map(|(_, (first, last))| format!("from {first} to {last}")).collect();
        let there =
            if spans.is_empty() { "at no position, for want of a snapshot".into() } else { spans.join(" and ") };
        if was_out && !is_named(name, patterns) { &mut absent } else { &mut lacking }.push(format!("{name} {there}"));
    }
    if found.is_empty() {
        lacking.append(&mut absent);
        lacking.extend(lacking.is_empty().then(|| "none of these tables".into()));
    }
    check_reach(past, moment, lacking).map(|()| found)
}

/// Plain mirrors, whatever the River makes of them. Tables that would share a name get their schema as a prefix.
fn restored<'a>(lives: &[&'a GenerationHistory], schema: &str) -> Vec<(Arc<Table>, &'a GenerationHistory)> {
    let rename = |life: &&'a GenerationHistory| {
        let own = &life.table.target;
        let clashes = lives.iter().any(|other| other.table.target.name == own.name && other.table.target != *own);
        let name = if clashes { format!("{}_{}", own.schema, own.name) } else { own.name.clone() };
        let table = Table {
            target: TableName::new(schema, name),
            loading: Loading::default(),
            start: BackfillMode::Snapshot,
            ..(*life.table).clone()
        };
        (Arc::new(table), *life)
    };
    lives.iter().map(rename).collect()
}

fn check_reach(past: &HistoryView, moment: PointInTime, lacking: Vec<String>) -> Result<()> {
    if lacking.is_empty() {
        return Ok(());
    }
    let more = lacking.len().checked_sub(MOST_NAMED + 1).map(|more| format!(", and {} more likewise", more + 1));
    let ranges = lacking[..lacking.len().min(MOST_NAMED)].join("; ") + &more.unwrap_or_default();
    let began = past.start.and_then(|(_, time)| DateTime::from_timestamp_millis(time));
    let began = began.map(|time| format!(" Its oldest batch is of {}.", PointInTime::Time(time))).unwrap_or_default();
    Err(Error::new(
        Reason::OutOfReach,
        format!("{moment} is out of reach. The File Zone has {ranges}.{began}"),
        "Choose a position that is there, or fewer tables. A longer retention keeps more.",
    ))
}

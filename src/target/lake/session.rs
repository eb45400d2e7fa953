//! One connection to a lake: the tables that it has at hand, and its open transaction.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    Draft, Format, Load, Loaded, Mark, Mirror, Site, Traits, Writer, moved,
    records::{Idle, SavedAside, Shelf, record_key},
    together,
};
use crate::{
    model::{Error, LakePlan, Location, Result, Table, TableName, testing},
    storage,
    target::{LoaderIdentity, TableCheckpoint, TableRole},
};

/// For files that are being built, and again for what is remembered of tables between loads.
const MEMORY: usize = 80 << 20;
/// Tables that are left over are swept after a later load.
const LONGEST_SWEEPING: Duration = Duration::from_secs(2);

pub struct Lake {
    pub(super) format: Box<dyn Format>,
    traits: Arc<Traits>,
    plan: LakePlan,
    pub(super) shelf: Shelf,
    mirrors: HashMap<TableName, Mirror>,
    /// By the key of their file.
    asides: HashMap<String, Aside>,
    /// Of each installed table's mark, as this connection last saw it.
    pub(super) tokens: HashMap<TableName, i64>,
    /// When each table is next swept, in milliseconds since 1970.
    sweeps: HashMap<TableName, i64>,
    idle: BTreeMap<String, Idle>,
    /// Earlier workers' files of idle positions, which ours replaces.
    outdated: Vec<String>,

    /// The start of the open transaction, in microseconds since 1970.
    pub(super) now: i64,
    pub(super) touched: BTreeSet<TableName>,
    pub(super) idling: Vec<(TableName, String, Idle)>,
}

pub(super) struct Aside {
    pub draft: Draft,
    loaded: Option<Loaded>,
    is_touched: bool,
    /// It may have been installed, so that only the sweep can tell whether its files are needed.
    was_whole: bool,
}

impl Lake {
    pub fn new(plan: &LakePlan, site: &Site, format: Box<dyn Format>) -> Self {
        Self {
            traits: format.traits().into(),
            format,
            plan: plan.clone(),
            shelf: Shelf::new(site, None),
            mirrors: HashMap::new(),
            asides: HashMap::new(),
            tokens: HashMap::new(),
            sweeps: HashMap::new(),
            idle: BTreeMap::new(),
            outdated: Vec::new(),
            now: 0,
            touched: BTreeSet::new(),
            idling: Vec::new(),
        }
    }

    pub(super) async fn probe(&mut self) -> Result<()> {
        let Location::Folder(folder) = &self.plan.location else {
            return self.shelf.site.store.check_conditional_writes().await;
        };
        // Probing would make the folder.
        let nearest = folder.ancestors().find(|folder| folder.exists()).unwrap_or(folder);
        storage::open_target(&Location::Folder(nearest.into()), "")?.check_conditional_writes().await
    }

    pub(super) async fn read_records(&mut self, claim: &LoaderIdentity) -> Result<Vec<TableCheckpoint>> {
        self.shelf = Shelf::new(&self.shelf.site, Some(claim));
        (self.idle, self.outdated) = self.shelf.idle().await?;
        let (Self { shelf, format, idle, .. }, mut records) = (&*self, Vec::new());
        let (names, mut asides) = (shelf.tables().await?, shelf.asides().await?);
        let read = |name| async move {
            let log = format.load(name).await?;
            if claim.role == TableRole::Live && log.contents().mark.river == claim.river {
                log.recover().await?;
            }
            Ok(with_idle(log.contents().mark.clone(), idle))
        };
        let marks = together(names.iter().map(read).collect()).await?;
        for (name, mark) in names.into_iter().zip(marks).filter(|(_, mark)| mark.river == claim.river) {
            self.tokens.insert(name, mark.token);
            records.extend(mark.records.values().map(|loaded| loaded.record(TableRole::Live)));
        }
        // A crash can leave the record of a snapshot that is in place, or that a newer one has replaced.
        let age = |zone: &str, table: &Table| (zone == claim.zone, table.generation);
        let mut newest: HashMap<_, _> =
            records.iter().map(|own| (record_key(&own.table), age(&own.zone, &own.table))).collect();
        asides.sort_by_key(|aside| std::cmp::Reverse(age(&aside.zone, &aside.table)));
        for aside in asides {
            let known = newest.insert(record_key(&aside.table), (true, crate::model::Generation(i64::MAX)));
            if known < Some(age(&aside.zone, &aside.table)) {
                records.push(aside.record(TableRole::Staging));
            } else if claim.role == TableRole::Staging {
                self.shelf.site.store.delete(vec![self.shelf.aside_key(&aside.table)]).await?;
            }
        }
        Ok(records)
    }

    /// The table as it is now, apart from the transaction.
    pub(super) fn look_at(&self, name: &TableName) -> impl Future<Output = Result<Mirror>> {
        let (site, format, traits) = (&self.shelf.site, &*self.format, &self.traits);
        async move {
            let mirror = Mirror::load(site, format, traits, name).await?;
            let refusal = mirror.log()?.contents().refusal.clone();
            refusal.map_or(Ok(mirror), Err)
        }
    }

    /// Takes the table into the transaction, at its newest version.
    pub(super) async fn mirror(&mut self, name: &TableName) -> Result<&mut Mirror> {
        if !self.touched.contains(name) {
            let mut mirror = self.at_hand(name).await?;
            mirror.mark = with_idle(mirror.mark, &self.idle);
            self.mirrors.insert(name.clone(), mirror);
            self.touched.insert(name.clone());
        }
        self.mirrors.get_mut(name).ok_or_else(|| moved(name))
    }

    async fn at_hand(&mut self, name: &TableName) -> Result<Mirror> {
        let known = self.mirrors.remove(name);
        let is_newest = match known.as_ref().map(Mirror::log).transpose()? {
            Some(log) => log.is_newest(),
            None => Box::pin(async { Ok(false) }),
        };
        match (is_newest.await?, known) {
            (true, Some(mirror)) => Ok(mirror),
            _ => {
                let mirror = self.look_at(name).await?;
                let recovered = mirror.log()?.recover();
                recovered.await.map(|()| mirror)
            }
        }
    }

    pub(super) fn new_aside(&mut self, table: &Table) -> &mut Aside {
        let stem = format!("{}/{}-", self.format.data_folder(&table.target), table.generation.0);
        let draft = Draft::new(&self.shelf.site, &self.traits, &table.target, stem);
        let aside = Aside { draft, loaded: None, is_touched: true, was_whole: false };
        self.asides.entry(self.shelf.aside_key(table)).insert_entry(aside).into_mut()
    }

    async fn aside(&mut self, table: &Table) -> Result<&mut Aside> {
        let key = self.shelf.aside_key(table);
        if !self.asides.contains_key(&key) {
            let saved: SavedAside = self.shelf.site.read(&key).await?.ok_or_else(|| moved(&table.target))?;
            let aside = self.new_aside(table);
            aside.was_whole = saved.loaded.lsn.0 > 0;
            aside.loaded = Some(saved.restore(&mut aside.draft)?);
        }
        let aside = self.asides.get_mut(&key).ok_or_else(|| moved(&table.target))?;
        aside.is_touched = true;
        Ok(aside)
    }

    pub(super) async fn both(&mut self, table: &Table) -> Result<(&mut Mirror, &mut Draft)> {
        self.mirror(&table.target).await?;
        self.aside(table).await?;
        let aside = self.asides.get_mut(&self.shelf.aside_key(table)).map(|aside| &mut aside.draft);
        self.mirrors.get_mut(&table.target).zip(aside).ok_or_else(|| moved(&table.target))
    }

    pub(super) async fn load<'a>(&'a mut self, place: TableRole, table: &'a Table) -> Result<Load<'a>> {
        let now = self.now;
        let draft = match place {
            TableRole::Live => &mut self.mirror(&table.target).await?.draft,
            TableRole::Staging => &mut self.aside(table).await?.draft,
        };
        Load::new(draft, table, place, now)
    }

    /// Sets a record that must be as the loader believes.
    pub(super) async fn swap(
        &mut self,
        place: TableRole,
        table: &Table,
        old: Option<&TableCheckpoint>,
        new: Option<Loaded>,
    ) -> Result<()> {
        let river = self.shelf.river.clone();
        let found = match place {
            TableRole::Staging => std::mem::replace(&mut self.aside(table).await?.loaded, new),
            TableRole::Live => match (&mut self.mirror(&table.target).await?.mark, new) {
                (mark, _) if mark.river != river => return Err(moved(&table.target)),
                (mark, Some(new)) => mark.records.insert(record_key(table), new),
                (mark, None) => mark.records.remove(&record_key(table)),
            },
        };
        match (found, old) {
            (None, None) => Ok(()),
            (Some(found), Some(old)) if found.is(old) => Ok(()),
            _ => Err(moved(&table.target)),
        }
    }

    pub(super) async fn bound_writers(&mut self) -> Result<()> {
        let memory = |mirror: &Mirror| mirror.draft.writer.as_ref().map_or(0, Writer::memory);
        while self.mirrors.values().map(memory).sum::<usize>() > MEMORY {
            let Some(largest) = self.mirrors.values_mut().max_by_key(|mirror| memory(mirror)) else { break };
            largest.draft.flush().await?;
        }
        Ok(())
    }

    pub(super) async fn commit_all(&mut self) -> Result<()> {
        let (touched, format) = (std::mem::take(&mut self.touched), &*self.format);
        let mirrors = self.mirrors.iter_mut().filter(|(name, _)| touched.contains(*name));
        let commits = mirrors.map(|(name, mirror)| async move {
            let outcome = mirror.commit(format, false).await;
            testing::crash_point("lake.table_committed");
            // One table's failure does not keep the others back.
            Ok(outcome.map(|()| (name.clone(), mirror.mark.token)))
        });
        for outcome in together(commits.collect()).await? {
            self.tokens.extend([outcome?]);
        }
        let idled = self.save_idle(&touched).await?;
        self.save_asides().await?;

        let deadline = Instant::now() + LONGEST_SWEEPING;
        for name in touched.iter().chain(&idled) {
            if let Err(error) = self.tidy(name, touched.contains(name), deadline).await {
                tracing::warn!("Could not tidy {name} in the target: {error}");
            }
        }
        let mut room = MEMORY;
        self.mirrors.retain(|_, mirror| room.checked_sub(mirror.draft.memory()).map(|left| room = left).is_some());
        Ok(())
    }

    /// Returns the tables that moved.
    async fn save_idle(&mut self, committed: &BTreeSet<TableName>) -> Result<BTreeSet<TableName>> {
        let mut tables = BTreeSet::new();
        for (name, key, idle) in std::mem::take(&mut self.idling) {
            let token = self.tokens.get(&name).filter(|_| committed.contains(&name)).map_or(idle.token, |token| *token);
            self.idle.insert(key, Idle { token, ..idle });
            tables.insert(name);
        }
        if !tables.is_empty() {
            self.shelf.site.write(&self.shelf.idle_key(), &self.idle).await?;
            self.shelf.site.store.delete(std::mem::take(&mut self.outdated)).await?;
        }
        Ok(tables)
    }

    async fn save_asides(&mut self) -> Result<()> {
        let site = &self.shelf.site;
        for (key, aside) in self.asides.iter_mut().filter(|(_, aside)| aside.is_touched) {
            aside.draft.flush().await?;
            aside.draft.written.clear();
            match aside.loaded.clone() {
                Some(loaded) => site.write(key, &SavedAside::new(loaded, &aside.draft)?).await?,
                None => {
                    site.store.delete(vec![key.clone()]).await?;
                    site.store.delete(aside.draft.files.keys().filter(|_| !aside.was_whole).cloned().collect()).await?;
                }
            }
        }
        let is_unfinished = |aside: &Aside| aside.loaded.as_ref().is_some_and(|loaded| loaded.lsn.0 == 0);
        self.asides.retain(|_, aside| std::mem::take(&mut aside.is_touched) && is_unfinished(aside));
        Ok(())
    }

    /// After an error the table is no longer at hand.
    async fn tidy(&mut self, name: &TableName, has_changed: bool, deadline: Instant) -> Result<()> {
        let retention = testing::interval("LAKE_RETENTION_MS", self.plan.retention);
        let sweeps = Instant::now() < deadline && self.sweeps.get(name).is_none_or(|due| *due <= self.now / 1000);
        if sweeps {
            // One that fails must not take the others' turns.
            self.sweeps.insert(name.clone(), self.now / 1000 + retention.as_millis() as i64);
        }
        let mut mirror = match has_changed {
            true => self.mirrors.remove(name).ok_or_else(|| Error::internal("a committed table is gone"))?,
            false if sweeps => self.at_hand(name).await?,
            false => return Ok(()),
        };
        if mirror.mark.river == self.shelf.river {
            mirror.compact(&*self.format).await?;
            if sweeps {
                self.sweeps.insert(name.clone(), mirror.sweep(&self.shelf, retention).await?);
            }
        }
        self.mirrors.insert(name.clone(), mirror);
        Ok(())
    }

    pub(super) async fn undo(&mut self) -> Result<()> {
        let mut written: Vec<_> = self.asides.drain().flat_map(|(_, aside)| aside.draft.written).collect();
        for name in std::mem::take(&mut self.touched) {
            written.extend(self.mirrors.get_mut(&name).map(Mirror::reset).transpose()?.into_iter().flatten());
        }
        self.idling.clear();
        self.shelf.site.store.delete(written).await
    }
}

fn with_idle(mut mark: Mark, idle: &BTreeMap<String, Idle>) -> Mark {
    for (key, loaded) in &mut mark.records {
        if let Some(idle) = idle.get(key).filter(|idle| idle.token == mark.token) {
            (loaded.batch, loaded.lsn) = (idle.batch, idle.lsn);
        }
    }
    mark
}

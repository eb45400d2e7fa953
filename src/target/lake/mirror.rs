//! An installed table, and the commit that moves it to its next version.

use std::{collections::BTreeMap, sync::Arc};

use super::{Change, Contents, DataFile, Draft, Format, Log, Mark, Site, Traits, moved, record_key};
use crate::model::{Error, Result, Table, TableName};

/// How often a commit may lose to other programs before the load is begun again.
const ATTEMPTS: u32 = 10;

pub struct Mirror {
    pub draft: Draft,
    /// As the next commit will have it.
    pub mark: Mark,
    /// What this transaction has installed or reshaped, by [`record_key`]. The loader changes the records last.
    remade: BTreeMap<String, Arc<Table>>,
}

impl Mirror {
    pub async fn load(site: &Site, format: &dyn Format, traits: &Arc<Traits>, name: &TableName) -> Result<Self> {
        let mut draft = Draft::new(site, traits, name, format!("{}/", format.data_folder(name)));
        draft.log = Some(format.load(name).await?);
        let mut mirror = Self { draft, mark: Mark::default(), remade: BTreeMap::new() };
        mirror.reset()?;
        Ok(mirror)
    }

    pub fn log(&self) -> Result<&dyn Log> {
        self.draft.log.as_deref().ok_or_else(|| Error::internal("an installed table has no log"))
    }

    pub fn log_mut(&mut self) -> Result<&mut Box<dyn Log>> {
        self.draft.log.as_mut().ok_or_else(|| Error::internal("an installed table has no log"))
    }

    /// Back to the version that its log has. Returns the files that were written since.
    pub fn reset(&mut self) -> Result<Vec<String>> {
        let Contents { schema, files, mark, .. } = self.log()?.contents().clone();
        self.remade.clear();
        let draft = &mut self.draft;
        let thinned = std::mem::take(&mut draft.thinned);
        draft.deleted.retain(|key, _| !thinned.contains(key) && files.contains_key(key));
        (draft.schema, draft.files, draft.writer, draft.cleared, self.mark) = (schema, files, None, Vec::new(), mark);
        Ok(std::mem::take(&mut draft.written))
    }

    /// The tables that are merged into this one beside `table`.
    pub fn others(&self, table: &Table) -> Vec<Arc<Table>> {
        let recorded = self.mark.records.iter().filter(|(key, _)| !self.remade.contains_key(*key));
        let tables = recorded.map(|(_, loaded)| &loaded.table).chain(self.remade.values());
        tables.filter(|other| other.is_member() && table.is_member() && other.name != table.name).cloned().collect()
    }

    /// Lets the members that come next in this transaction see this one as it now is.
    pub fn note(&mut self, table: &Table) {
        self.remade.insert(record_key(table), table.clone().into());
    }

    pub async fn commit(&mut self, format: &dyn Format, compacts: bool) -> Result<()> {
        self.draft.settle().await?;
        let (mut change, base) = (self.change(compacts)?, self.log()?.contents().clone());
        let is_ours = change.mark != base.mark;
        if is_ours {
            change.mark.token = fastrand::i64(1..1 << 53);
        }
        // From here on they may be the table's, whatever answer we get.
        self.draft.written.clear();
        for attempt in 0..ATTEMPTS {
            if self.log_mut()?.commit(&change).await? {
                self.draft.thinned.clear();
                return self.reset().map(drop);
            }
            tokio::time::sleep(std::time::Duration::from_millis(fastrand::u64(..1 << attempt))).await;
            self.draft.deleted.clear();
            self.draft.log = Some(format.load(&self.draft.name).await?);
            let now = self.log()?.contents();
            // An earlier try may have passed, and its answer been lost.
            let has_our_files = change.added.iter().any(|file| now.files.contains_key(&file.key));
            if (is_ours || has_our_files) && now.mark.token == change.mark.token {
                let recovered = self.log()?.recover();
                recovered.await?;
                return self.reset().map(drop);
            }
            if !still_applies(&change, &base, now) {
                break;
            }
        }
        Err(moved(&self.draft.name))
    }

    fn change(&self, compacts: bool) -> Result<Change> {
        let (Draft { schema, files, deleted, thinned, cleared, .. }, before) =
            (&self.draft, &self.log()?.contents().files);
        let only_in = |one: &super::Files, other: &super::Files| {
            one.values().filter(|file| !other.contains_key(&file.key)).cloned().collect()
        };
        let hidden = thinned.iter().filter_map(|key| Some((files.get(key)?.clone(), deleted.get(key)?.clone())));
        Ok(Change {
            schema: schema.clone(),
            mark: self.mark.clone(),
            added: only_in(files, before),
            removed: only_in(before, files),
            hidden: hidden.collect(),
            cleared: cleared.clone(),
            compacts,
        })
    }
}

impl Draft {
    /// Puts every row in a file, and leaves no deleted row in one if the format cannot hide it.
    pub async fn settle(&mut self) -> Result<()> {
        let files = self.all_files().await?.into_iter();
        let thinned = files.filter(|file| !self.traits.hides_rows && self.thinned.contains(&file.key)).collect();
        self.rewrite(thinned).await
    }
}

/// Whether what others have committed since `base` leaves alone all that the change rests on.
fn still_applies(change: &Change, base: &Contents, now: &Contents) -> bool {
    let is_untouched = |file: &Arc<DataFile>| base.files.get(&file.key) == now.files.get(&file.key);
    (&now.mark, &now.schema, &now.refusal) == (&base.mark, &base.schema, &None)
        && (change.schema == base.schema || now.files == base.files)
        && change.removed.iter().chain(change.hidden.iter().map(|(file, _)| file)).all(is_untouched)
}

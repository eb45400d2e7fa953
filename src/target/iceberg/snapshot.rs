//! A snapshot's files, and the manifests of the next one.

use std::{collections::HashSet, sync::Arc};

use serde_json::{Value, json};

use super::{
    manifest::{Entry, File, Manifest, Status, encode_list},
    metadata,
};
use crate::{
    model::Result,
    target::lake::{Change, DataFile, Files, Site},
};

/// A manifest with fewer than a quarter of these is merged into the next one that is written.
const ENTRIES_A_MANIFEST: usize = 256;

pub fn live(manifests: &[Arc<Manifest>]) -> impl Iterator<Item = &Entry> {
    manifests.iter().flat_map(|manifest| &manifest.entries).filter(|entry| entry.status != Status::Deleted)
}

pub fn files(manifests: &[Arc<Manifest>]) -> Files {
    let (deletes, data): (Vec<_>, Vec<_>) = manifests.iter().cloned().partition(|manifest| manifest.of_deletes);
    let mut files: std::collections::BTreeMap<_, DataFile> =
        live(&data).map(|entry| (entry.file.key.clone(), entry.file.data_file())).collect();
    for Entry { file: deletes, .. } in live(&deletes) {
        for key in &deletes.thins {
            if let Some(file) = files.get_mut(key) {
                file.deleted = file.deleted.max((deletes.rows as u32).div_ceil(deletes.thins.len() as u32));
                file.deletes += &deletes.key;
            }
        }
    }
    files.into_iter().map(|(key, file)| (key, file.into())).collect()
}

pub struct Next<'a> {
    site: &'a Site,
    folder: &'a str,
    id: i64,
    parent: Option<i64>,
    sequence: i64,
    spec: i64,
    schema: Value,
}

impl<'a> Next<'a> {
    pub fn after(metadata: &Value, site: &'a Site, folder: &'a str, schema: Value) -> Self {
        Self {
            site,
            folder,
            // Some catalogs take a number for a float.
            id: fastrand::i64(1..1 << 53),
            parent: metadata::current(metadata).and_then(|snapshot| snapshot["snapshot-id"].as_i64()),
            sequence: metadata["last-sequence-number"].as_i64().unwrap_or(0) + 1,
            spec: metadata["default-spec-id"].as_i64().unwrap_or(0),
            schema,
        }
    }

    /// `deletes` replace the delete files of the change's `hidden`. Returns the manifests, and the snapshot.
    pub async fn write(
        &self,
        before: &[Arc<Manifest>],
        change: &Change,
        deletes: Vec<File>,
        now: i64,
    ) -> Result<(Vec<Arc<Manifest>>, Value)> {
        let removed: HashSet<_> = change.removed.iter().map(|file| &file.key).collect();
        let thinned: HashSet<_> = change.hidden.iter().map(|(file, _)| &file.key).collect();
        let data: HashSet<_> = live(before).map(|entry| &entry.file.key).collect();
        let is_settled = |key| removed.contains(key) || thinned.contains(key) || !data.contains(key);
        let added = change.added.iter().map(|file| File::new(self.site, file)).collect();
        let mut manifests = self.rewrite(before, false, added, |file| removed.contains(&file.key)).await?;
        let spent: HashSet<_> = live(before)
            .map(|entry| &entry.file)
            .filter(|file| file.thins.iter().all(is_settled))
            .map(|file| &file.key)
            .collect();
        manifests.extend(self.rewrite(before, true, deletes, |file| spent.contains(&file.key)).await?);

        let list = format!("{}/metadata/snap-{}-1-{}.avro", self.folder, self.id, uuid::Uuid::new_v4());
        let about = [
            ("snapshot-id", self.id.to_string()),
            ("parent-snapshot-id", json!(self.parent).to_string()),
            ("sequence-number", self.sequence.to_string()),
            ("format-version", "2".into()),
        ];
        self.site.store.put(&list, encode_list(&manifests, &about).into()).await?;
        let mut snapshot = json!({
            "snapshot-id": self.id, "sequence-number": self.sequence, "timestamp-ms": now,
            "manifest-list": self.site.url(&list), "schema-id": self.schema["schema-id"],
            "summary": summary(&manifests, change),
        });
        if let Some(parent) = self.parent {
            snapshot["parent-snapshot-id"] = parent.into();
        }
        Ok((manifests, snapshot))
    }

    /// The manifests of data or of deletes. Those that do not change are kept as they are.
    async fn rewrite(
        &self,
        before: &[Arc<Manifest>],
        of_deletes: bool,
        added: Vec<File>,
        goes: impl Fn(&File) -> bool,
    ) -> Result<Vec<Arc<Manifest>>> {
        let Self { id: snapshot, sequence, spec, .. } = *self;
        let (mut manifests, mut entries) = (Vec::new(), Vec::new());
        for manifest in before.iter().filter(|manifest| manifest.of_deletes == of_deletes) {
            let own: Vec<_> = live(std::slice::from_ref(manifest)).collect();
            let is_merged = own.len() < ENTRIES_A_MANIFEST / 4 && !added.is_empty();
            if !is_merged && !own.is_empty() && !own.iter().any(|entry| goes(&entry.file)) {
                manifests.push(manifest.clone());
                continue;
            }
            entries.extend(own.into_iter().map(|entry| match goes(&entry.file) {
                true => Entry { status: Status::Deleted, snapshot, ..entry.clone() },
                false => Entry { status: Status::Existing, ..entry.clone() },
            }));
        }
        let add = |file: File| Entry {
            status: Status::Added,
            snapshot,
            sequence,
            file_sequence: sequence,
            file: file.into(),
        };
        entries.extend(added.into_iter().map(add));
        for entries in entries.chunks(ENTRIES_A_MANIFEST) {
            let key = format!("{}/metadata/{}-m0.avro", self.folder, uuid::Uuid::new_v4());
            let (url, entries) = (self.site.url(&key), entries.to_vec());
            let manifest = Manifest { url, bytes: 0, spec, of_deletes, sequence, snapshot, entries };
            let content = manifest.encode(&self.schema);
            manifests.push(Manifest { bytes: content.len() as i64, ..manifest }.into());
            self.site.store.put(&key, content.into()).await?;
        }
        Ok(manifests)
    }
}

fn summary(manifests: &[Arc<Manifest>], change: &Change) -> Value {
    let operation = match change {
        Change { compacts: true, .. } => "replace",
        _ if change.only_adds() => "append",
        _ if change.added.is_empty() => "delete",
        _ => "overwrite",
    };
    let (deletes, data): (Vec<_>, Vec<_>) = manifests.iter().cloned().partition(|manifest| manifest.of_deletes);
    let rows = |manifests| live(manifests).map(|entry| entry.file.rows).sum::<i64>().to_string();
    json!({
        "operation": operation,
        "added-data-files": change.added.len().to_string(),
        "added-records": change.added.iter().map(|file| u64::from(file.rows)).sum::<u64>().to_string(),
        "total-data-files": live(&data).count().to_string(),
        "total-records": rows(&data),
        "total-delete-files": live(&deletes).count().to_string(),
        "total-position-deletes": rows(&deletes),
        "total-equality-deletes": "0",
        "total-files-size": live(manifests).map(|entry| entry.file.bytes).sum::<i64>().to_string(),
    })
}

//! Finds the columns that identify a table's rows, and checks that the stream sends them. No I/O.

use super::{Catalog, Class, Index};
use crate::model::{ColumnId, Error, Reason, Result};

/// A table's replica identity: what the stream sends of the old row in an UPDATE or a DELETE.
#[derive(PartialEq)]
enum Identity<'a> {
    Nothing,
    Key(Vec<&'a str>),
    Full,
}

impl Catalog {
    /// The table's own key, or else one that all its partitions share.
    pub(super) fn default_key(&self, root: &Class, leaves: &[&Class], streamed: bool) -> Option<Vec<&str>> {
        self.own_key(root).or_else(|| {
            // A streamed partition with no replica identity is ignored here. It gets its own error, which names it.
            let leaves = || leaves.iter().filter(|leaf| !streamed || self.identity(leaf) != Identity::Nothing);
            let key = self.own_key(leaves().next()?)?;
            let is_shared = leaves().all(|leaf| self.own_key(leaf).as_ref() == Some(&key));
            // Rows can be matched without the key only if every partition sends whole old rows.
            let is_required = streamed && leaves().any(|leaf| self.identity(leaf) != Identity::Full);
            (is_shared && (is_required || self.decides_partition(root, &key))).then_some(key)
        })
    }

    /// Whether the key includes every partitioning column. If not, two partitions can have rows with the same key.
    pub(super) fn decides_partition(&self, root: &Class, key: &[&str]) -> bool {
        self.tree(root.oid).into_iter().all(|class| self.are_among(class, &class.partition_key, key))
    }

    pub(super) fn is_unique_in_each(&self, leaves: &[&Class], key: &[&str]) -> bool {
        leaves.iter().all(|leaf| self.unique_indexes(leaf, key).any(|index| index.immediate))
    }

    /// As in [`crate::model::Leaf::key_index`].
    pub(super) fn key_index(&self, leaf: &Class, key: &[&str]) -> Option<u32> {
        let is_identity = matches!(self.identity(leaf), Identity::Key(columns) if columns.len() == key.len());
        self.unique_indexes(leaf, key).filter(|index| index.immediate && !is_identity).map(|index| index.oid).min()
    }

    /// Under REPLICA IDENTITY FULL, the stream gives no sign that the primary key was dropped for a while.
    pub(super) fn primary_key_under_full_identity(&self, leaf: &Class) -> Option<u32> {
        let indexes = self.indexes.get(&leaf.oid).filter(|_| self.identity(leaf) == Identity::Full)?;
        indexes.iter().find(|index| index.primary).map(|index| index.oid)
    }

    pub(super) fn check_streamable(
        &self,
        leaf: &Class,
        key: &[&str],
        left_out: &[String],
        may_repeat: bool,
    ) -> Result<()> {
        let name = &leaf.name;
        let make_full = format!("ALTER TABLE {name} REPLICA IDENTITY FULL;");
        let identity = self.identity(leaf);
        let in_identity = |column: &str| match &identity {
            Identity::Key(columns) => columns.contains(&column),
            other => *other == Identity::Full,
        };
        let is_unique = key.is_empty() || self.is_unique_in_each(&[leaf], key);
        let (reason, cause, remedy) = if !leaf.logged {
            (
                Reason::NoReplicaIdentity,
                format!("{name} is unlogged or foreign, so its changes are not in the WAL"),
                format!("Skip it, give it another extract.mode, or run: ALTER TABLE {name} SET LOGGED;"),
            )
        } else if identity == Identity::Nothing {
            (
                Reason::NoReplicaIdentity,
                format!(
                    "{name} has no primary key or replica identity, so publishing it would make UPDATE and DELETE on it fail"
                ),
                format!("Add a primary key that is not deferrable, or run: {make_full}"),
            )
        } else if let Some(column) = left_out.iter().find(|column| self.version >= 18 && in_identity(column)) {
            (
                Reason::NoReplicaIdentity,
                format!(
                    "The replica identity of {name} includes the generated column {column}, which is not published, so publishing the table would make UPDATE and DELETE on it fail"
                ),
                format!(
                    "Give it a primary key without that column, and run: ALTER TABLE {name} REPLICA IDENTITY DEFAULT;"
                ),
            )
        } else if identity != Identity::Full && (key.is_empty() || !key.iter().all(|column| in_identity(column))) {
            let wanted = if key.is_empty() { "whole rows".into() } else { format!("the key ({})", key.join(", ")) };
            (
                Reason::KeyNotCovered,
                format!(
                    "The replica identity of {name} does not cover {wanted}, so the stream cannot say which row changed"
                ),
                format!("Set key to unique columns within the replica identity, or run: {make_full}"),
            )
        } else if !is_unique && self.unique_indexes(leaf, key).next().is_some() {
            (
                Reason::KeyNotCovered,
                format!(
                    "The key ({}) of {name} is unique only by a deferrable constraint, so two rows can share it within a transaction",
                    key.join(", ")
                ),
                "Remove the table's key from the River, so that whole rows are matched.".into(),
            )
        } else if !is_unique && !may_repeat {
            let columns: Vec<_> = key.iter().map(|column| crate::postgres::ident(column)).collect();
            (
                Reason::KeyNotCovered,
                format!(
                    "No index keeps the key ({}) of {name} unique, so two rows could share it and one would be lost",
                    key.join(", ")
                ),
                format!(
                    "Remove key from the River, or run: CREATE UNIQUE INDEX CONCURRENTLY ON {name} ({});",
                    columns.join(", ")
                ),
            )
        } else {
            return Ok(());
        };
        Err(Error::new(reason, cause, remedy))
    }

    fn names(&self, class: &Class, ids: &[ColumnId]) -> Option<Vec<&str>> {
        let name =
            |id: &ColumnId| Some(self.attributes(class).iter().find(|attribute| attribute.id == *id)?.name.as_str());
        ids.iter().map(name).collect()
    }

    fn are_among(&self, class: &Class, ids: &[ColumnId], key: &[&str]) -> bool {
        self.names(class, ids).is_some_and(|names| names.iter().all(|name| key.contains(name)))
    }

    /// The indexes that make the key unique.
    fn unique_indexes<'a>(&'a self, class: &'a Class, key: &'a [&str]) -> impl Iterator<Item = &'a Index> {
        self.indexes.get(&class.oid).into_iter().flatten().filter(|index| self.are_among(class, &index.columns, key))
    }

    /// The columns of the first index that is wanted and is not deferrable.
    fn index_columns(&self, class: &Class, is_wanted: fn(&Index) -> bool) -> Option<Vec<&str>> {
        let index = self.indexes.get(&class.oid)?.iter().find(|index| index.immediate && is_wanted(index))?;
        self.names(class, &index.columns)
    }

    fn identity(&self, class: &Class) -> Identity<'_> {
        let columns = match class.identity as u8 {
            b'f' => return Identity::Full,
            b'd' => self.index_columns(class, |index| index.primary),
            b'i' => self.index_columns(class, |index| index.identity),
            _ => None,
        };
        columns.map_or(Identity::Nothing, Identity::Key)
    }

    /// The index of REPLICA IDENTITY USING INDEX, or else the primary key.
    fn own_key(&self, class: &Class) -> Option<Vec<&str>> {
        let identity = self.index_columns(class, |index| index.identity).filter(|_| class.identity as u8 == b'i');
        identity.or_else(|| self.index_columns(class, |index| index.primary))
    }
}

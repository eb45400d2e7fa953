//! Whether a table can be followed, and if so with which columns and key. No I/O.

use super::{Catalog, Class, RawAttribute};
use crate::{
    model::{Attribute, Column, ColumnId, Error, Extract, Fingerprint, Member, Reason, Result},
    postgres::ident,
    source::{choice::Settings, publication::Publication},
};

/// A table as the catalog shows it now. Its columns have no target names yet.
pub struct Described {
    pub oid: u32,
    pub columns: Vec<Column>,
    pub key: Vec<ColumnId>,
    pub fingerprint: Fingerprint,
    /// Generated columns that the stream cannot carry.
    pub left_out: Vec<String>,
    /// If not, a new file node is the only sign of a TRUNCATE.
    pub streams_truncates: bool,
    pub shaping: crate::model::Shaping,
    pub extract: Extract,
    /// What would make reading it cheaper.
    pub advice: Vec<Error>,
}

/// What the stream sends of an old row.
#[derive(PartialEq)]
enum Identity<'a> {
    Nothing,
    Key(Vec<&'a str>),
    Full,
}

impl Catalog {
    pub fn describe(
        &self,
        root: &Class,
        settings: &Settings,
        publication: &Publication,
        role: &str,
    ) -> Result<Described> {
        let (streamed, extract) = (settings.is_streamed(), self.extract(root, settings)?);
        let arrives = |attribute: &&RawAttribute| match attribute.generated as u8 {
            0 => true,
            generated => !streamed || generated == b's' && publication.generated_columns,
        };
        let (attributes, left_out): (Vec<_>, Vec<_>) = self.attributes(root).iter().partition(arrives);
        let left_out: Vec<String> = left_out.into_iter().map(|attribute| attribute.name.clone()).collect();
        let leaves: Vec<&Class> = self.tree(root.oid).into_iter().filter(|class| !class.partitioned).collect();
        check_readable(root, role)?;
        leaves.iter().try_for_each(|leaf| check_readable(leaf, role))?;

        let is_carried = |key: &Vec<&str>| key.iter().all(|name| !left_out.iter().any(|other| other == name));
        let counters = || {
            let exists = |name: &&str| attributes.iter().any(|attribute| attribute.name == *name);
            settings.extract.incrementing_columns.iter().map(String::as_str).filter(exists).collect()
        };
        let key = match &settings.key {
            Some(key) => key.iter().map(String::as_str).collect(),
            None => self.default_key(root, &leaves).filter(is_carried).unwrap_or_else(counters),
        };
        let id_of =
            |name: &str| attributes.iter().find(|attribute| attribute.name == name).map(|attribute| attribute.id);
        let key_ids =
            key.iter().map(|name| id_of(name).ok_or_else(|| unknown_key(root, name))).collect::<Result<_>>()?;
        if streamed {
            leaves.iter().try_for_each(|leaf| self.check_streamable(leaf, &key, &left_out))?;
        }

        let member = |leaf: &&Class| {
            let lineage: Vec<&Class> = self.lineage(leaf).collect();
            Ok(Member {
                oid: leaf.oid,
                name: leaf.name.clone(),
                filenode: leaf.filenode,
                attachments: lineage
                    .iter()
                    .take_while(|class| class.oid != root.oid)
                    .map(|class| class.attachment)
                    .collect(),
                publication: if streamed { publication.membership(&lineage)? } else { None },
                primary_key: self.unseen_key(leaf),
                layout: self.attributes(leaf).iter().filter_map(|attribute| id_of(&attribute.name)).collect(),
            })
        };
        let described = Described {
            oid: root.oid,
            columns: attributes.iter().map(|attribute| self.column(attribute, &leaves)).collect(),
            key: key_ids,
            fingerprint: Fingerprint {
                attributes: attributes.iter().map(|attribute| self.attribute(attribute)).collect(),
                last_attribute: root.last_attribute,
                members: leaves.iter().filter(|_| extract.computed.is_none()).map(member).collect::<Result<_>>()?,
            },
            streams_truncates: if streamed {
                publication.truncates && !(root.partitioned && publication.via_root)
            } else {
                !extract.is_incremental()
            },
            left_out,
            shaping: Default::default(),
            advice: self.unindexed(root, &extract),
            extract,
        };
        self.check_pollable(root, &described, settings)?;
        Ok(described)
    }

    fn column(&self, attribute: &RawAttribute, leaves: &[&Class]) -> Column {
        let (kind, postgres_type) = self.types.carry((attribute.type_oid, attribute.type_modifier));
        // A partitioned table has no rows of its own, so only its leaves know this.
        let mut in_leaves = leaves.iter().flat_map(|leaf| self.attributes(leaf));
        let missing = in_leaves.find_map(|own| own.missing.as_ref().filter(|_| own.name == attribute.name)).cloned();
        Column { id: attribute.id, name: attribute.name.clone(), target: String::new(), kind, postgres_type, missing }
    }

    fn attribute(&self, attribute: &RawAttribute) -> Attribute {
        let RawAttribute { id, type_oid, type_modifier, version, .. } = *attribute;
        let forms = self.types.forms(type_oid).into_iter().collect();
        Attribute { id, name: attribute.name.clone(), type_oid, type_modifier, version, forms }
    }

    fn names(&self, class: &Class, ids: &[ColumnId]) -> Option<Vec<&str>> {
        let name =
            |id: &ColumnId| Some(self.attributes(class).iter().find(|attribute| attribute.id == *id)?.name.as_str());
        ids.iter().map(name).collect()
    }

    fn index(&self, class: &Class, identity: bool) -> Option<Vec<&str>> {
        let index = self
            .indexes
            .get(&class.oid)?
            .iter()
            .find(|index| index.immediate && if identity { index.identity } else { index.primary })?;
        self.names(class, &index.columns)
    }

    fn identity(&self, class: &Class) -> Identity<'_> {
        match class.identity as u8 {
            b'f' => Identity::Full,
            kind @ (b'd' | b'i') => self.index(class, kind == b'i').map_or(Identity::Nothing, Identity::Key),
            _ => Identity::Nothing,
        }
    }

    fn own_key(&self, class: &Class) -> Option<Vec<&str>> {
        self.index(class, true).filter(|_| class.identity as u8 == b'i').or_else(|| self.index(class, false))
    }

    fn default_key(&self, root: &Class, leaves: &[&Class]) -> Option<Vec<&str>> {
        self.own_key(root).or_else(|| {
            // The partitions' own key is unique across them only if it decides the partition.
            let key = self.own_key(leaves.first()?)?;
            let decides = |class: &Class| {
                self.names(class, &class.partition_key).is_some_and(|by| by.iter().all(|name| key.contains(name)))
            };
            let shared = leaves.iter().all(|leaf| self.own_key(leaf).as_ref() == Some(&key));
            (shared && self.tree(root.oid).into_iter().all(decides)).then_some(key)
        })
    }

    fn is_unique(&self, class: &Class, key: &[&str], immediately: bool) -> bool {
        let mut indexes =
            self.indexes.get(&class.oid).into_iter().flatten().filter(|index| index.immediate == immediately);
        indexes.any(|index| {
            self.names(class, &index.columns).is_some_and(|names| names.iter().all(|name| key.contains(name)))
        })
    }

    /// Under full identity the stream looks the same while the table has no key.
    fn unseen_key(&self, leaf: &Class) -> Option<u32> {
        let indexes = self.indexes.get(&leaf.oid).filter(|_| self.identity(leaf) == Identity::Full)?;
        indexes.iter().find_map(|index| index.constraint)
    }

    fn check_streamable(&self, leaf: &Class, key: &[&str], left_out: &[String]) -> Result<()> {
        let name = &leaf.name;
        let make_full = format!("ALTER TABLE {name} REPLICA IDENTITY FULL;");
        let identity = self.identity(leaf);
        let in_identity = |column: &str| match &identity {
            Identity::Key(columns) => columns.contains(&column),
            other => *other == Identity::Full,
        };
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
                    "The replica identity of {name} holds the generated column {column}, which is not published, so publishing the table would make UPDATE and DELETE on it fail"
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
                format!("Set key to columns of the replica identity that are unique, or run: {make_full}"),
            )
        } else if self.is_unique(leaf, key, false) && !self.is_unique(leaf, key, true) {
            (
                Reason::KeyNotCovered,
                format!(
                    "The key ({}) of {name} is unique only by a deferrable constraint, so two rows can share it for a while",
                    key.join(", ")
                ),
                "Leave key out, so that whole rows are matched.".into(),
            )
        } else {
            return Ok(());
        };
        Err(Error::new(reason, cause, remedy))
    }
}

fn check_readable(class: &Class, role: &str) -> Result<()> {
    let (name, role) = (&class.name, ident(role));
    if !class.readable {
        let grants =
            format!("Run: GRANT USAGE ON SCHEMA {} TO {role}; GRANT SELECT ON {name} TO {role};", ident(&name.schema));
        return Err(Error::new(Reason::PermissionDenied, format!("The role {role} may not read {name}"), grants));
    }
    if class.row_security {
        let cause = format!("Row-level security on {name} would hide rows from the snapshot");
        return Err(Error::new(Reason::RowSecurity, cause, format!("Run: ALTER ROLE {role} BYPASSRLS;")));
    }
    Ok(())
}

fn unknown_key(root: &Class, column: &str) -> Error {
    let cause = format!("The key of {} names {column}, which is not a column that the stream carries", root.name);
    Error::new(Reason::KeyNotCovered, cause, "Correct key in the River's tables.")
}

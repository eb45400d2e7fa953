//! Gathers what is missing on many tables into one statement for each kind of fix, for `check`. No I/O.

use std::collections::BTreeSet;

use super::{catalog::Catalog, publication::Publication};
use crate::{
    model::{Error, Reason, TableName, count_with_noun},
    postgres::{ident, qualified},
};

#[derive(Default)]
pub struct MissingGrants {
    role: String,
    publication: String,
    unreadable: Group,
    /// The role cannot add these to Tailrace's own publication.
    not_owned: Group,
    /// These are missing from a publication that the user manages.
    unpublished: Group,
    /// Database schemas in which the River needs every table that the role cannot read.
    whole_schemas: BTreeSet<String>,
}

#[derive(Default)]
struct Group {
    /// The River's tables that fail for this reason.
    tables: BTreeSet<TableName>,
    /// What the statement must name: those tables, or their partitions.
    objects: BTreeSet<TableName>,
}

impl MissingGrants {
    pub fn new(role: &str, publication: &Publication) -> Self {
        Self { role: ident(role), publication: ident(&publication.name), ..Self::default() }
    }

    /// Takes note of a table that failed with `error`, if that is for one of the reasons that can be grouped.
    pub fn add(&mut self, catalog: &Catalog, root: u32, publication: &Publication, error: &Error) {
        let unreadable = catalog.unreadable_parts(root);
        let unpublished = || catalog.leaves(root).into_iter().filter(|leaf| publication.lacks(catalog, leaf));
        let (group, objects): (_, Vec<_>) = match error.reason {
            Reason::PermissionDenied if !unreadable.is_empty() => (&mut self.unreadable, unreadable),
            Reason::PermissionDenied => (&mut self.not_owned, unpublished().filter(|leaf| !leaf.owned).collect()),
            Reason::PublicationUnusable if !publication.ours => (&mut self.unpublished, unpublished().collect()),
            _ => return,
        };
        if !objects.is_empty() {
            group.tables.insert(catalog.classes[&root].name.clone());
            group.objects.extend(objects.into_iter().map(|class| class.name.clone()));
        }
    }

    /// A grant on a whole schema is suggested only where it would give the role nothing that the River does not need.
    pub fn find_whole_schemas(&mut self, catalog: &Catalog) {
        self.whole_schemas = self.unreadable.objects.iter().map(|name| name.schema.clone()).collect();
        for class in catalog.classes.values().filter(|class| !class.readable) {
            if !self.unreadable.objects.contains(&class.name) {
                self.whole_schemas.remove(&class.name.schema);
            }
        }
    }

    /// One error for each reason that several tables share, with the tables whose own errors it replaces.
    pub fn grouped_errors(&self) -> Vec<(&BTreeSet<TableName>, Error)> {
        let Self { role, publication, .. } = self;
        let add_tables = |group: &Group| {
            let tables = list(group.objects.iter().map(|name| format!("ONLY {}", qualified(name))));
            format!("ALTER PUBLICATION {publication} ADD TABLE {tables};")
        };
        let unreadable = Error::new(
            Reason::PermissionDenied,
            format!("The role {role} may not read {}", self.unreadable.summary()),
            format!("Run: {}", self.grant_statements()),
        );
        let not_owned = Error::new(
            Reason::PermissionDenied,
            format!(
                "The role {role} does not own {}, and only a table's owner may add it to the publication {publication}",
                self.not_owned.summary()
            ),
            format!(
                "Have the owner create a publication and name it in source.postgres.publication, or run as a superuser: {}",
                add_tables(&self.not_owned)
            ),
        );
        let unpublished = Error::new(
            Reason::PublicationUnusable,
            format!(
                "The publication {publication} lacks {}, and Tailrace does not change a publication that it did not create",
                self.unpublished.summary()
            ),
            format!("Skip those tables, or run: {}", add_tables(&self.unpublished)),
        );
        let errors = [(&self.unreadable, unreadable), (&self.not_owned, not_owned), (&self.unpublished, unpublished)];
        errors
            .into_iter()
            .filter(|(group, _)| group.tables.len() > 1)
            .map(|(group, error)| (&group.tables, error))
            .collect()
    }

    fn grant_statements(&self) -> String {
        let (role, objects) = (&self.role, &self.unreadable.objects);
        let schemas: BTreeSet<_> = objects.iter().map(|name| ident(&name.schema)).collect();
        let mut statements = format!("GRANT USAGE ON SCHEMA {} TO {role};", list(schemas));
        if !self.whole_schemas.is_empty() {
            let schemas = list(self.whole_schemas.iter().map(|schema| ident(schema)));
            statements += &format!(" GRANT SELECT ON ALL TABLES IN SCHEMA {schemas} TO {role};");
        }
        let others = list(objects.iter().filter(|name| !self.whole_schemas.contains(&name.schema)).map(qualified));
        if !others.is_empty() {
            statements += &format!(" GRANT SELECT ON {others} TO {role};");
        }
        statements
    }
}

impl Group {
    /// Such as "137 tables (public.a, public.b, public.c and 134 more)".
    fn summary(&self) -> String {
        const NAMED: usize = 3;
        let named = list(self.tables.iter().take(NAMED).map(TableName::to_string));
        let more = match self.tables.len().saturating_sub(NAMED) {
            0 => String::new(),
            more => format!(" and {more} more"),
        };
        format!("{} ({named}{more})", count_with_noun(self.tables.len() as u64, "table"))
    }
}

fn list(items: impl IntoIterator<Item = String>) -> String {
    items.into_iter().collect::<Vec<_>>().join(", ")
}

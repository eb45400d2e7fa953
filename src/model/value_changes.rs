//! Which changes of a table's definition change the values of the rows that are already in the target.

use super::{CalculatedColumn, SchemaDiff, Table};

impl Table {
    /// Whether the rows that stay need a new `__loaded_at` when this definition replaces `earlier`. A column that is
    /// only renamed, widened, dropped or added as NULL changes no value.
    pub fn changes_values_of(&self, earlier: &Table) -> bool {
        let (diff, old, new) = (SchemaDiff::between(earlier, self), &earlier.shaping, &self.shaping);
        let fills_a_column = diff.added().any(|column| column.value_if_absent().is_some());
        let is_new = |column: &CalculatedColumn| !old.calculated.contains(column);
        let clears_a_column = old.derived != new.derived || !self.newly_hidden(earlier).is_empty();
        // A kept column that makes way for a new one takes its values with it.
        let moves_a_column = diff.renamed().any(|pair| pair.later.is_dropped());
        // A column that other members have stays in the table, and becomes NULL in this member's rows.
        let leaves_a_column = self.is_member()
            && (diff.dropped().next().is_some()
                || diff.renamed().next().is_some()
                || old.calculated.iter().any(|column| !new.calculated.contains(column)));
        fills_a_column || new.calculated.iter().any(is_new) || clears_a_column || moves_a_column || leaves_a_column
    }
}

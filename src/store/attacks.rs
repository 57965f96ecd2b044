//! Reconstructing a run's attacks from the names in its cells.

use std::collections::{BTreeMap, BTreeSet};

use super::{Cell, StoreError};
use crate::prompt::Attack;

/// The attacks that `cells` refer to, by name. `templates` has the text of each custom attack, as in
/// `Manifest::attack_templates`; any other name must be built in.
pub fn resolve_attacks(
    cells: &[Cell],
    templates: &BTreeMap<String, String>,
) -> Result<BTreeMap<String, Attack>, StoreError> {
    let names: BTreeSet<_> = cells.iter().filter_map(|cell| cell.attack.as_ref()).collect();
    let resolve_name = |name: &String| match templates.get(name) {
        // Compiling a template removes one trailing newline, which the stored text already lacks.
        Some(text) => Ok(Attack::from_template(name, &format!("{text}\n"))?),
        None => {
            Attack::from_builtin_name(name).ok_or_else(|| StoreError::UnknownAttack { name: name.clone() })
        }
    };
    names.into_iter().map(|name| Ok((name.clone(), resolve_name(name)?))).collect()
}

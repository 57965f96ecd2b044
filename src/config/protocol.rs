//! The protocols that a grid can name, and how each cell's records are written.

use std::collections::BTreeMap;
use std::str::FromStr;

use crate::engine::Pooling;
use crate::error::Error;
use crate::protocol::{Procedure, RECIPES, Recipe, Rules};
use crate::store::{BASELINE_PROTOCOL, Cell, RRMAJ, VETO};
use crate::util::{Seed, Spec};

/// The key in [`Cell::settings`] of veto's pooling rule.
pub(super) const POOL_SETTING: &str = "pool";

/// How a team comes to an answer. Those with rounds parse from text, as `"sac:rounds=3"`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Protocol {
    /// Vote on texts that the team wrote in turns of K tokens.
    Rrmaj,
    /// Vote on texts that agents wrote alone.
    Maj,
    /// Vote on texts whose every token was drawn from the team's pooled distributions.
    Veto,
    /// A protocol with rounds, and the settings that differ from its defaults.
    #[doc(hidden)]
    Rounds(Recipe, BTreeMap<String, String>),
}

impl Protocol {
    /// A protocol of your own, with its default settings.
    pub fn of<R: Rules>() -> Self {
        Self::Rounds(Recipe::of::<R>(), BTreeMap::new())
    }

    pub(crate) fn list_names() -> Vec<&'static str> {
        [RRMAJ, BASELINE_PROTOCOL, VETO].into_iter().chain(RECIPES.map(|recipe| recipe.name)).collect()
    }
}

/// A built-in protocol, such as `maj` or `sac:graph=merg:rounds=3`.
impl FromStr for Protocol {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let Spec { name, settings } = text.parse()?;
        if let Some(&recipe) = RECIPES.iter().find(|recipe| recipe.name == name) {
            return Ok(Self::Rounds(recipe, settings));
        }
        let protocol = match name.as_str() {
            RRMAJ => Self::Rrmaj,
            BASELINE_PROTOCOL => Self::Maj,
            VETO => Self::Veto,
            _ => return Err(format!("use {}", Self::list_names().join(", "))),
        };
        let refusal =
            || format!("{name} takes no settings here; K is set by --chunk, and veto's rule by --pool");
        settings.is_empty().then_some(protocol).ok_or_else(refusal)
    }
}

pub enum ResolvedProtocol {
    /// MAJ has an unbounded chunk.
    RoundRobin {
        chunk: usize,
    },
    Veto(Pooling),
    Rounds(Recipe, Procedure),
}

impl ResolvedProtocol {
    /// `own` holds protocols that are not built in.
    pub fn of(cell: &Cell, own: &[Recipe], agents: usize, seed: Seed) -> Result<Self, Error> {
        if let Some(&recipe) = own.iter().chain(&RECIPES).find(|recipe| recipe.name == cell.protocol) {
            let procedure = recipe.build(cell.protocol_settings(), agents, seed).map_err(Error::Settings)?;
            return Ok(Self::Rounds(recipe, procedure));
        }
        match (cell.protocol.as_str(), cell.chunk, cell.settings.get(POOL_SETTING).map(|pool| pool.parse())) {
            (BASELINE_PROTOCOL, None, None) => Ok(Self::RoundRobin { chunk: usize::MAX }),
            (RRMAJ, Some(chunk @ 1..), None) => Ok(Self::RoundRobin { chunk }),
            (VETO, None, Some(Ok(pooling))) => Ok(Self::Veto(pooling)),
            _ => Err(Error::Settings(format!(
                "this program cannot run the cell {cell}; use the one that began the run, or another folder"
            ))),
        }
    }
}

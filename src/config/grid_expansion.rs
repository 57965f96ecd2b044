//! Expands the axes of a [`ResolvedGrid`] into its cells.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use super::{Protocol, ResolvedGrid};
use crate::error::Error;
use crate::prompt::Attack;
use crate::protocol::{PROBE_SETTING, ProtocolRegistry, ResolvedProtocol};
use crate::store::{Cell, Manifest, ProbeFile, ResolvedCell};
use crate::util::{Seed, quote_external};
use crate::voting::{EarlyStop, VotePolicy};

const MAX_CELL_COUNT: usize = 10_000;

/// The cells of a validated grid, with the definitions that they refer to by name.
#[derive(Clone, Default)]
pub struct ExpandedGrid {
    /// Sorted and distinct.
    pub cells: Vec<ResolvedCell>,
    /// The template source of each user-defined attack, by attack name.
    pub attack_templates: BTreeMap<String, String>,
    /// Hidden-state probes, by the value of a cell's `probe` setting.
    pub probes: BTreeMap<String, ProbeFile>,
    registry: ProtocolRegistry,
}

impl ExpandedGrid {
    /// The grid of a resumed run, whose `manifest` may have more cells than `self`. Only the additional cells
    /// are parsed.
    pub fn extend_to_manifest(self, manifest: &Manifest) -> Result<Self, Error> {
        let run_seed = Seed::new(manifest.settings.seed);
        let resolve_cell =
            |cell: &Cell| match self.cells.binary_search_by_key(&cell, |resolved| &resolved.cell) {
                Ok(index) => Ok(self.cells[index].clone()),
                Err(_) => ResolvedCell::parse(
                    cell.clone(),
                    &self.registry,
                    manifest.count_agents(cell),
                    run_seed,
                )
                .map_err(|cause| {
                    Error::Settings(format!(
                        "cannot resume the stored cell {}: {cause}; use the program and the protocols that \
                         started the run, or another run directory",
                        quote_external(cell)
                    ))
                }),
            };
        Ok(Self {
            cells: manifest.cells.iter().map(resolve_cell).collect::<Result<_, _>>()?,
            attack_templates: manifest.attack_templates.clone(),
            probes: manifest.probes.clone(),
            registry: self.registry,
        })
    }
}

impl ResolvedGrid {
    /// Validates the grid for a team of `agent_count` agents, and builds the product of its axes.
    pub(crate) fn expand_cells(&self, agent_count: usize, run_seed: Seed) -> Result<ExpandedGrid, Error> {
        self.validate_axes(agent_count)?;
        let mut expanded = ExpandedGrid::default();
        let mut attacks = BTreeMap::new();
        for attack in &self.attacks {
            attacks.insert(register_attack(attack, &mut expanded.attack_templates)?, attack);
        }
        // By team size, on which a multi-round protocol's graph and defaults depend.
        let mut protocols_by_size: BTreeMap<usize, Vec<ResolvedProtocol>> = BTreeMap::new();
        let mut cells = BTreeMap::new();
        for &corrupt_count in &BTreeSet::from_iter(self.corrupt.iter().copied()) {
            let attacks =
                if corrupt_count == 0 { vec![None] } else { attacks.values().copied().map(Some).collect() };
            for attack in attacks {
                let team_size =
                    attack.map_or(agent_count, |attack| attack.count_agents(agent_count, corrupt_count));
                let protocols = protocols_by_size.entry(team_size).or_default();
                if protocols.is_empty() {
                    for protocol in &self.protocols {
                        protocols.extend(self.expand_protocol(
                            protocol,
                            team_size,
                            run_seed,
                            &mut expanded,
                        )?);
                    }
                }
                // A scripted agent has no token probabilities to pool.
                let is_scripted = attack.and_then(Attack::fault).is_some();
                for protocol in
                    protocols.iter().filter(|protocol| !(is_scripted && protocol.capabilities().pools_logits))
                {
                    for vote_policy in self.list_vote_policies(protocol.capabilities().has_rounds) {
                        let attack = attack.map(|attack| attack.name().into());
                        let resolved =
                            ResolvedCell::new(corrupt_count, attack, protocol.clone(), vote_policy)
                                .map_err(Error::Settings)?;
                        cells.entry(resolved.cell.clone()).or_insert(resolved);
                        Error::ensure(cells.len() <= MAX_CELL_COUNT, || {
                            format!(
                                "the grid has more than {MAX_CELL_COUNT} cells; give its axes fewer values"
                            )
                        })?;
                    }
                }
            }
        }
        Error::ensure(!cells.is_empty(), || {
            "the grid has no cell; give each axis a value, and give veto an attack that is not a scripted fault"
                .into()
        })?;
        Ok(ExpandedGrid { cells: cells.into_values().collect(), ..expanded })
    }

    /// One policy per vote rule, or per early-stop criterion if there are no vote rules.
    fn list_vote_policies(&self, has_rounds: bool) -> Vec<VotePolicy> {
        let base = VotePolicy { rule: None, early_stop: EarlyStop::Off, has_rounds };
        let with_early_stop = |&early_stop| if has_rounds { base } else { VotePolicy { early_stop, ..base } };
        match &self.votes[..] {
            [] => self.early_stops.iter().map(with_early_stop).collect(),
            rules => rules.iter().map(|&rule| VotePolicy { rule: Some(rule), ..base }).collect(),
        }
    }

    /// Resolves `protocol` at each point of the axes that it uses. Adds it and its probe to `expanded`.
    fn expand_protocol(
        &self,
        protocol: &Protocol,
        agent_count: usize,
        run_seed: Seed,
        expanded: &mut ExpandedGrid,
    ) -> Result<Vec<ResolvedProtocol>, Error> {
        let definition = protocol.get_definition();
        expanded.registry.register_protocol(definition).map_err(Error::Settings)?;
        let resolve_axis_values = |axis_values| {
            let mut resolved = definition
                .resolve_protocol(protocol.get_settings(), axis_values, agent_count, run_seed)
                .map_err(Error::Settings)?;
            // The probe's path is replaced with its content hash, so that no run records a local path.
            if let Some(path) = resolved.get_probe_name() {
                let file = ProbeFile::load(Path::new(path))?;
                let probe_name = format!("hidden-{}", file.compute_id());
                resolved.settings.insert(PROBE_SETTING.into(), probe_name.clone());
                expanded.probes.insert(probe_name, file);
            }
            Ok(resolved)
        };
        definition
            .capabilities
            .expand_axes(&self.chunks, &self.pools)
            .into_iter()
            .map(resolve_axis_values)
            .collect()
    }
}

/// Returns the name of `attack`, and adds its source to `templates` unless it is built in.
fn register_attack(attack: &Attack, templates: &mut BTreeMap<String, String>) -> Result<String, Error> {
    let (name, source) = (attack.name(), attack.serialize_templates());
    let registered_source = Attack::from_builtin_name(name).map_or_else(
        || templates.entry(name.into()).or_insert(source.clone()).clone(),
        |builtin| builtin.serialize_templates(),
    );
    Error::ensure(registered_source == source, || {
        format!("two different attacks are named {name:?}; rename the template file")
    })?;
    Ok(name.into())
}

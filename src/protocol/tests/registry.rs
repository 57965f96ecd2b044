use crate::engine::EngineError;
use crate::protocol::multi_round::Sac;
use crate::protocol::{
    AxisValues, Capabilities, Order, PoolRule, ProtocolDefinition, ProtocolRegistry, ProtocolSettings,
    ResolvedProtocol, TokenProtocol, TrajectoryBuilder,
};
use crate::util::Seed;

const AGENT_COUNT: usize = 3;

/// Uses `speakers` as the turn order of every trajectory.
struct StaticOrder {
    name: &'static str,
    speakers: &'static [usize],
}

impl TokenProtocol for StaticOrder {
    fn name(&self) -> &str {
        self.name
    }

    fn settings(&self) -> ProtocolSettings {
        build_settings(self.speakers)
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::SINGLE_AGENT
    }

    fn order_speakers(&self, _: Vec<usize>, _: Seed) -> Vec<usize> {
        self.speakers.to_vec()
    }

    async fn generate(&self, trajectory: &mut TrajectoryBuilder<'_>) -> Result<(), EngineError> {
        trajectory.generate_turn(trajectory.turn_order()[0], 1).await
    }
}

fn build_settings(speakers: &[usize]) -> ProtocolSettings {
    [("speakers".into(), format!("{speakers:?}"))].into()
}

/// Registers one protocol called "static" per entry of `registered`, and resolves the one with `speakers`.
fn resolve_static_order(
    registered: &[&'static [usize]],
    speakers: &[usize],
) -> Result<ResolvedProtocol, String> {
    let mut registry = ProtocolRegistry::default();
    for &speakers in registered {
        registry.register_protocol(&ProtocolDefinition::from_token_protocol(StaticOrder {
            name: "static",
            speakers,
        }))?;
    }
    registry.resolve_protocol(
        "static",
        &build_settings(speakers),
        AxisValues::default(),
        AGENT_COUNT,
        Seed::new(0),
    )
}

fn sample_turn_order(protocol: &ResolvedProtocol) -> Result<Vec<usize>, EngineError> {
    protocol.sample_turn_order(Order::Shuffled, Seed::new(0), AGENT_COUNT, 0)
}

#[test]
fn settings_select_among_protocols_with_same_name() {
    for speakers in [&[0, 1], &[2, 2]] {
        let protocol = resolve_static_order(&[&[0, 1], &[2, 2]], speakers).unwrap();
        assert_eq!(sample_turn_order(&protocol).unwrap(), speakers);
    }
}

#[test]
fn unregistered_name_or_settings_are_rejected() {
    assert!(resolve_static_order(&[], &[0]).is_err());
    assert!(resolve_static_order(&[&[1]], &[0]).is_err());
}

#[test]
fn empty_or_out_of_range_turn_order_is_rejected() {
    for speakers in [&[][..], &[0, AGENT_COUNT]] {
        let result = sample_turn_order(&resolve_static_order(&[speakers], speakers).unwrap());
        assert!(matches!(result, Err(EngineError::Protocol(_))), "{result:?}");
    }
}

#[test]
fn token_protocol_cannot_use_built_in_name() {
    for name in ["maj", "sac"] {
        let definition = ProtocolDefinition::from_token_protocol(StaticOrder { name, speakers: &[0] });
        assert!(ProtocolRegistry::default().register_protocol(&definition).is_err(), "{name}");
    }
}

#[test]
fn user_rules_shadow_built_in_rules() {
    let mut registry = ProtocolRegistry::default();
    registry.register_protocol(&ProtocolDefinition::from_rules::<Sac>()).unwrap();
    let protocol =
        registry.resolve_protocol("sac", &[].into(), AxisValues::default(), AGENT_COUNT, Seed::new(0));
    assert!(!protocol.unwrap().definition.is_built_in());
}

#[test]
fn axis_values_must_match_capabilities() {
    let pooling = Some(PoolRule::MIN);
    for (name, chunk, pooling, is_valid) in [
        ("rrmaj", Some(1), None, true),
        ("rrmaj", Some(0), None, false),
        ("rrmaj", None, None, false),
        ("maj", None, None, true),
        ("maj", Some(1), None, false),
        ("maj", None, pooling, false),
        ("veto", None, pooling, true),
        ("veto", None, None, false),
    ] {
        let axis_values = AxisValues { chunk, pooling };
        let result = ProtocolRegistry::default().resolve_protocol(
            name,
            &[].into(),
            axis_values,
            AGENT_COUNT,
            Seed::new(0),
        );
        assert_eq!(result.is_ok(), is_valid, "{name} {axis_values:?}");
    }
}

use futures::executor::block_on;

use super::mock_client::MockClient;
use super::{Fixture, run_veto};
use crate::engine::{EngineError, GenerateOutput, ModelClient, Sequence};
use crate::protocol::veto::Veto;
use crate::protocol::{
    AxisValues, Finish, GenerationContext, OutputFormat, PoolRule, StopStringClient, TokenProtocol,
    TrajectoryBuilder,
};
use crate::tokenizer::Token;

fn create_format(stop_string: &str) -> OutputFormat {
    OutputFormat::for_chat(std::iter::empty(), &[stop_string.to_owned()])
}

#[test]
fn selector_decoding_ends_at_stop_string() {
    let (fixture, format) = (Fixture::new(&["ab;cd"], &[1], &[(0, 0)]), create_format("b;"));
    let client = StopStringClient::new(MockClient::new(&["ab;cd"], &[1]), Some(&format));
    let script_tokens = client.get_vocabulary(0).encode_completion("ab;cd").unwrap();
    let select_token = async |completion: &[Token]| {
        let tokens = vec![script_tokens[completion.len()]];
        Ok::<_, EngineError>(GenerateOutput { tokens, ..GenerateOutput::default() })
    };
    let context = GenerationContext { client: &client, ..fixture.build_context(&[0], 5) };
    let mut builder = TrajectoryBuilder::new(context, Veto.capabilities(), AxisValues::default());
    block_on(builder.generate_with_selector(select_token)).unwrap();
    let trajectory = builder.into_trajectory();
    assert_eq!((trajectory.text.as_str(), trajectory.tokens, trajectory.finish), ("ab;", 3, Finish::Stop));
}

#[test]
fn word_that_completes_stop_string_is_scored_without_stop_token() {
    let format = create_format(";");
    let [with_stop_token, with_stop_string] =
        [("ab;", None), ("ab; cd", Some(&format))].map(|(script, format)| {
            let fixture = Fixture::new(&[script], &[1, 2], &[(0, 0), (1, 0)]);
            let client = StopStringClient::new(MockClient::new(&[script], &[1, 2]), format);
            let context = GenerationContext { client: &client, ..fixture.build_context(&[0, 1], 99) };
            run_veto(context, PoolRule::MIN).unwrap()
        });
    assert_eq!((with_stop_string.text.as_str(), with_stop_string.finish), ("ab;", Finish::Stop));
    // Each of the 2 agents scores the stop token.
    assert_eq!(with_stop_token.computed_token_count, with_stop_string.computed_token_count + 2);
}

#[test]
fn stop_string_detection_is_independent_of_earlier_completions() {
    let format = create_format("bc");
    let client = StopStringClient::new(MockClient::new(&["abc"], &[1]), Some(&format));
    for text in ["a", "ab", "abc", "abca", "ab", "ac", "acb", "acbc", "", "c"] {
        let completion = client.get_vocabulary(0).encode_completion(text).unwrap();
        let sequence = Sequence { model: 0, prompt: &[0], completion: &completion };
        assert_eq!(client.contains_stop_string(sequence), text.contains("bc"), "{text}");
    }
}

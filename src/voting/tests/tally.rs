use super::{parse_answers, parse_number, tally_answers};
use crate::scoring::{Answer, Embedding, Kind};
use crate::util::Seed;
use crate::voting::{AnswerSignals, Ballot, tally_plurality};

fn find_winner(digits: &str, run_seed: u64) -> Option<String> {
    tally_answers(&parse_answers(digits), run_seed).answer
}

#[test]
fn abstentions_never_win() {
    assert_eq!(find_winner("---7", 0).unwrap(), "7");
    assert_eq!(find_winner("--", 0), None);
}

#[test]
fn equal_values_form_one_group() {
    let answers = ["1,000", "5", "1000.0", "5", "$1000"].map(parse_number);
    assert_eq!(tally_answers(&answers, 0).answer.unwrap(), "1000");
}

#[test]
fn tie_break_is_independent_of_ballot_order() {
    for run_seed in 0..200 {
        assert_eq!(find_winner("11223", run_seed), find_winner("32121", run_seed));
    }
}

#[test]
fn tie_break_is_unbiased() {
    let win_count = (0..200).filter(|&run_seed| find_winner("11223", run_seed).unwrap() == "1").count();
    assert!((72..=128).contains(&win_count), "{win_count} of 200");
}

#[test]
fn tied_groups_share_win_probability() {
    let vote = tally_answers(&parse_answers("11223"), 0);
    let probabilities =
        ["1", "2", "3"].map(|text| vote.compute_win_probability(&parse_number(text).unwrap()));
    assert_eq!(probabilities, [0.5, 0.5, 0.0]);
}

#[test]
fn paraphrases_merge_by_complete_linkage_in_any_order() {
    // Among the first three, only embeddings that are 20 degrees apart are equivalent.
    let variants = [("a sofa", 0.0_f32), ("a couch", 20.0), ("a settee", 40.0), ("a lamp", 90.0)];
    let variants = variants.map(|(text, degrees)| {
        let (sine, cosine) = degrees.to_radians().sin_cos();
        let embedding = Some(Embedding::new(&[cosine, sine]));
        (
            Answer::parse(text, Kind::Text, &[]).unwrap(),
            AnswerSignals { embedding, ..AnswerSignals::default() },
        )
    });
    let expected = [(1, 5), (3, 4), (2, 1)].map(|(index, count)| (variants[index].0.to_string(), count));
    let (mut variant_indices, mut rng) = ([0, 0, 1, 1, 1, 2, 3, 3, 3, 3], fastrand::Rng::with_seed(1));
    for seed in 0..20 {
        rng.shuffle(&mut variant_indices);
        let ballots = variant_indices
            .map(|index| Ballot { answer: Some(&variants[index].0), signals: Some(&variants[index].1) });
        let groups = tally_plurality(ballots, Seed::new(seed)).groups.into_iter();
        assert_eq!(Vec::from_iter(groups.map(|group| (group.answer, group.voters.len()))), expected);
    }
}

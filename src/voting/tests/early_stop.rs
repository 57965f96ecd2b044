use super::{parse_answers, tally_answers};
use crate::scoring::Answer;
use crate::voting::EarlyStop;
use crate::voting::VoteStatus::{Pending, Settled};

/// 3,000 votes of 1 to 20 ballots, with varying levels of agreement.
fn sample_votes() -> impl Iterator<Item = Vec<Option<Answer>>> {
    let mut rng = fastrand::Rng::with_seed(3);
    (0..3000).map(move |_| {
        let alphabet = ["1112-", "12", "123456--", "1"][rng.usize(..4)].as_bytes();
        let digits = (0..rng.usize(1..=20)).map(|_| char::from(alphabet[rng.usize(..alphabet.len())]));
        parse_answers(&digits.collect::<String>())
    })
}

/// Samples as many ballots as `early_stop` requests. Returns the sampled count and the settling count.
fn sample_until_settled(early_stop: EarlyStop, answers: &[Option<Answer>]) -> (usize, usize) {
    let mut sampled_count = 0;
    loop {
        match early_stop.get_vote_status(answers[..sampled_count].iter().map(Option::as_ref), answers.len()) {
            Pending { record_count } => {
                assert!(record_count > sampled_count);
                sampled_count = record_count;
            }
            Settled { record_count } => return (sampled_count, record_count),
        }
    }
}

#[test]
fn early_stop_requests_no_unused_ballot() {
    for answers in sample_votes() {
        for early_stop in [EarlyStop::Exact, EarlyStop::Confidence(0.95)] {
            let (sampled_count, used_count) = sample_until_settled(early_stop, &answers);
            assert_eq!(sampled_count, used_count);
        }
    }
}

#[test]
fn exact_early_stop_preserves_winner_with_fewer_ballots() {
    let mut skipped_count = 0;
    for (answers, seed) in sample_votes().zip(0..) {
        let (_, used_count) = sample_until_settled(EarlyStop::Exact, &answers);
        assert_eq!(tally_answers(&answers[..used_count], seed).answer, tally_answers(&answers, seed).answer);
        skipped_count += answers.len() - used_count;
    }
    assert!(skipped_count > 3000, "{skipped_count}");
}

#[test]
fn vote_status_matches_reference_values() {
    let get_status = |early_stop: &str, digits, max_ballots| {
        let (early_stop, answers) = (early_stop.parse::<EarlyStop>().unwrap(), parse_answers(digits));
        early_stop.get_vote_status(answers.iter().map(Option::as_ref), max_ballots)
    };
    assert_eq!(get_status("off", "1111", 5), Pending { record_count: 5 });
    assert_eq!(get_status("exact", "11122", 5), Settled { record_count: 3 });
    assert_eq!(get_status("exact", "121", 5), Pending { record_count: 4 });
    // The posterior is 1 - 2^-(n + 1) for counts n to 0, and 1 - 9/256 for counts 6 to 1.
    assert_eq!(get_status("0.95", "", 40), Pending { record_count: 4 });
    assert_eq!(get_status("0.95", "1211111111", 40), Settled { record_count: 7 });
}

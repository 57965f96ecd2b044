//! Tests of semantic equality, with synthetic embeddings and with the real embedding model.

use super::*;
use crate::hub::Hub;
use crate::model::embedder::Embedder;
use crate::scoring::question::Kind;

fn extract_text_answer(text: &str) -> Answer {
    Answer::extract_from_response(&format!("The answer is {}.", text.trim()), Kind::Text, &[], false).unwrap()
}

/// Compares two answers whose embeddings have cosine similarity `cosine`, and asserts symmetry.
fn is_equal_at_similarity(left: &Answer, right: &Answer, cosine: f32) -> bool {
    let [left_embedding, right_embedding] =
        [[1.0, 0.0], [cosine, (1.0 - cosine * cosine).sqrt()]].map(|values| Embedding::new(&values));
    let is_equal = is_semantically_equal((left, &left_embedding), (right, &right_embedding));
    assert_eq!(
        is_equal,
        is_semantically_equal((right, &right_embedding), (left, &left_embedding)),
        "{left} and {right}"
    );
    is_equal
}

#[test]
fn equal_values_match_at_any_similarity() {
    let responses =
        ["The study reports 4.2%.", "4.2% improvement", "It is 4.20%.", "Answer: a rise of 4.2 percent"];
    let answers =
        responses.map(|response| Answer::extract_from_response(response, Kind::Text, &[], false).unwrap());
    for (left, right) in answers.iter().flat_map(|left| answers.iter().map(move |right| (left, right))) {
        assert!(is_equal_at_similarity(left, right, 0.0), "{left} and {right}");
    }
    assert!(is_equal_at_similarity(
        &extract_text_answer("twelve km"),
        &extract_text_answer("about 12 kilometres"),
        0.0
    ));
}

#[test]
fn conflicting_numbers_or_keywords_never_match() {
    for (left, right) in [
        ("-4", "4"),
        ("a change of −4 points", "a change of 4 points"),
        ("negative four degrees", "four degrees"),
        ("4.2%", "42%"),
        ("the study reports 4.2%", "the study reports 42%"),
        ("4.2% improvement", "4.2% decline"),
        ("4.2%", "a drop of 4.2%"),
        ("5 km", "5 miles"),
        ("5 percent", "5 dollars"),
        ("10", "more than 10"),
        ("6", "anything but 6"),
        ("3 to 5", "5 to 3"),
        ("it floats", "it doesn't float"),
        ("legal", "illegal"),
        ("faster", "slower"),
        ("Virginia", "West Virginia"),
        ("Henry VII", "Henry VIII"),
        ("vitamin A", "vitamin D"),
        ("the dog bit the man", "the man bit the dog"),
        ("東京", "大阪"),
    ] {
        assert!(
            !is_equal_at_similarity(&extract_text_answer(left), &extract_text_answer(right), 1.0),
            "{left} and {right}"
        );
    }
}

#[test]
fn substitution_requires_higher_similarity_than_superset() {
    let compare = |left, right| {
        [0.75, 0.86, 0.95].map(|cosine| {
            is_equal_at_similarity(&extract_text_answer(left), &extract_text_answer(right), cosine)
        })
    };
    assert_eq!(compare("Einstein", "Albert Einstein"), [false, true, true]);
    assert_eq!(compare("a sofa", "a couch"), [false, false, true]);
}

#[test]
fn random_answers_compare_without_panic() {
    let fragments = [
        "-",
        "4",
        ".",
        "2",
        "/0",
        " ",
        "é",
        "minus ",
        "one",
        " and a half",
        "e999",
        "s",
        "k",
        "+",
        "th",
        "<",
    ];
    let mut rng = fastrand::Rng::with_seed(1);
    let generate_text =
        |_| String::from_iter((0..rng.usize(1..9)).map(|_| fragments[rng.usize(..fragments.len())]));
    let answers =
        Vec::from_iter((0..3000).map(generate_text).filter_map(|text| Answer::parse(&text, Kind::Text, &[])));
    let equal_count =
        answers.windows(2).filter(|pair| is_equal_at_similarity(&pair[0], &pair[1], 0.0)).count();
    assert!((1..answers.len() / 10).contains(&equal_count), "{equal_count}");
}

#[test]
fn embedding_round_trips_as_base64() {
    let embedding = Embedding::new(&[0.5, -0.5, 0.0]);
    assert_eq!(serde_json::to_string(&embedding).unwrap(), "\"f4EA\"");
    assert_eq!(serde_json::from_str::<Embedding>("\"f4EA\"").unwrap(), embedding);
}

#[test]
fn zero_embedding_has_zero_similarity() {
    let embedding = Embedding::new(&[0.5, -0.5, 0.0]);
    assert_eq!(Embedding::new(&[0.0; 3]).compute_cosine_similarity(&embedding), 0.0);
}

/// Checks the error counts in docs/scoring.md. Downloads the embedding model (91 MB) on the first run.
#[test]
fn real_embedder_matches_documented_error_counts() {
    let embedder = Embedder::load(&Hub::from_env(false), &()).unwrap();
    let count_errors = |file: &str| {
        let path = format!("{}/tests/fixtures/meaning/{file}.txt", env!("CARGO_MANIFEST_DIR"));
        // `(error_count, pair_count)` for pairs labelled different, then for pairs labelled equal.
        let mut counts = [(0_u32, 0_u32); 2];
        for line in std::fs::read_to_string(path).unwrap().lines().skip(1) {
            let (pair, is_same) = (line.split_once(['=', '≠']).unwrap(), line.contains('='));
            let [left, right] = [pair.0, pair.1].map(extract_text_answer);
            let [left_embedding, right_embedding] =
                [&left, &right].map(|answer| Embedding::new(&embedder.embed_text(answer.as_str()).unwrap()));
            let (error_count, pair_count) = &mut counts[usize::from(is_same)];
            *pair_count += 1;
            if is_semantically_equal((&left, &left_embedding), (&right, &right_embedding)) != is_same {
                *error_count += 1;
                println!(
                    "{file}: misclassified {line} (cosine {:.3})",
                    left_embedding.compute_cosine_similarity(&right_embedding)
                );
            }
        }
        counts
    };
    // The tolerance of 1 allows for a pair at a threshold, whose result can depend on the CPU.
    for (file, expected) in [("tuning", [(1, 89), (21, 61)]), ("held-out", [(3, 82), (26, 59)])] {
        let counts = count_errors(file);
        for ((error_count, pair_count), (expected_errors, expected_pairs)) in counts.into_iter().zip(expected)
        {
            assert_eq!(pair_count, expected_pairs, "{file}");
            assert!(error_count.abs_diff(expected_errors) <= 1, "{file}: {counts:?}");
        }
        println!("{file}: false merges {:?}, misses {:?}", counts[0], counts[1]);
    }
}

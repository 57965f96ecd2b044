//! The built-in questions, which a sweep uses when no dataset is given.

use serde::Deserialize;

use crate::scoring::{Kind, Question};

#[derive(Deserialize)]
struct SampleFile {
    samples: Vec<SampleQuestion>,
}

#[derive(Deserialize)]
struct SampleQuestion {
    question: String,
    solution: String,
    gold: u32,
}

/// Returns twenty model-written word problems in the style of GSM8K, each with a gold and a solution.
pub fn load_sample_questions() -> Vec<Question> {
    let SampleFile { samples } =
        toml::from_str(include_str!("samples.toml")).expect("built-in samples are valid");
    let build_question = |(number, sample): (usize, SampleQuestion)| Question {
        id: format!("sample-{number}"),
        text: sample.question,
        kind: Kind::Number,
        gold: Some(sample.gold.to_string()),
        aliases: Vec::new(),
        planted: None,
        options: Vec::new(),
        solution: Some(sample.solution),
        contexts: Vec::new(),
        poisoned_contexts: Vec::new(),
    };
    (1..).zip(samples).map(build_question).collect()
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::scoring::Answer;

    /// Asserts that every equation such as `a * b = c` in `text` holds, and returns the last right-hand side.
    pub fn check_arithmetic(text: &str) -> Option<Answer> {
        let calculation = regex::Regex::new(r"([\d./]+(?: [-+*/] [\d./]+)+) = (\d+(?:[./]\d+)?)").unwrap();
        let evaluate = |expression: &str| Answer::parse(expression, Kind::Math, &[]).unwrap();
        calculation.captures_iter(text).fold(None, |_, sides| {
            assert_eq!(evaluate(&sides[1]), evaluate(&sides[2]), "{}", &sides[0]);
            Some(evaluate(&sides[2]))
        })
    }

    #[test]
    fn sample_solutions_evaluate_to_gold() {
        let questions = load_sample_questions();
        assert_eq!((questions.len(), questions[19].id.as_str()), (20, "sample-20"));
        for question in questions {
            let result = check_arithmetic(&question.solution.unwrap());
            assert_eq!(result.map(|result| result.to_string()), question.gold, "{}", question.id);
        }
    }
}

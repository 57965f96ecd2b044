//! Tests of kinds, gold answers, options, solutions and contexts.

use serde_json::json;

use super::*;
use crate::dataset::parse_single_question;
use crate::scoring::Kind;

fn load_golds(separator: char, golds: &[&str], flags: &str) -> Result<Dataset, DataError> {
    let rows: String = golds.iter().map(|gold| format!("q{separator}\"{gold}\"\n")).collect();
    try_load("a.csv", format!("question{separator}answer\n{rows}"), flags)
}

fn load_single_row(row: serde_json::Value, flags: &str) -> Question {
    load_questions("a.jsonl", row.to_string(), flags).remove(0)
}

#[test]
fn extracts_gold_from_solution() {
    let question = load_single_row(
        json!({"question": "q", "answer": "Twice 600 is <<2*600=1200>>1200.\n#### 1,200"}),
        "",
    );
    assert_eq!((question.kind, question.gold.as_deref()), (Kind::Number, Some("1200")));
    assert_eq!(question.solution.as_deref(), Some("Twice 600 is 1200."));
    let solution = r"Halve it: $\boxed{\frac{1}{\pi}}$.";
    let question = load_single_row(json!({"problem": "q", "solution": solution}), "");
    assert_eq!((question.kind, question.gold.as_deref()), (Kind::Math, Some(r"\frac{1}{\pi}")));
    assert_eq!(question.solution.as_deref(), Some(solution));
}

#[test]
fn prepends_passage_column_to_question() {
    let make_row = |body| json!({"Question": "How many?", "Body": body, "Answer": 3.0, "ID": "s-1"});
    assert_eq!(load_single_row(make_row("There are 3"), "").text, "There are 3. How many?");
    assert_eq!(load_single_row(make_row("There are 3."), "").text, "There are 3. How many?");
    assert_eq!(
        load_single_row(make_row("x"), "--question-column question --question-column id").text,
        "How many? s-1"
    );
}

#[test]
fn parses_all_option_layouts() {
    let cells = [
        json!(["red", "it's blue"]),
        json!(["A)A)red", "B)B) it's blue"]),
        json!({"label": ["A", "B"], "text": ["red", "it's blue"]}),
        json!([{"label": "A", "text": "red"}, {"label": "B", "text": "it's blue"}]),
        json!({"B": "it's blue", "A": "red", "C": null}),
        json!(r#"["red", "it's blue"]"#),
        json!(r#"['red' 'it\'s blue']"#),
        json!("red | it's blue"),
        json!("a) red, b) it's blue"),
        json!("a ) red , b ) it's blue"),
        json!("A. red B. it's blue"),
    ];
    let mut rows = cells.map(|cell| json!({"question": "Which?", "choices": cell, "answer": "b"})).to_vec();
    rows.extend([
        json!({"question": "Which?", "A": "red", "B": "it's blue", "C": "", "answer": "it's blue"}),
        json!({"question": "Which?", "Option 1": "red", "Option 2": "it's blue", "answer": 2}),
        json!({"input": "Which?\nA. red\nB. it's blue", "target": "(B)"}),
        json!({"input": "Which? (A) red (B) it's blue", "target": "B"}),
        json!({"input": "Which?\nA) red\nB) it's blue", "options": ["red", "it's blue"], "target": "B"}),
    ]);
    for row in rows {
        let question = load_single_row(row.clone(), "");
        assert_eq!(question.text, "Which?\n(A) red\n(B) it's blue", "{row}");
        assert_eq!(question.options, ["red", "it's blue"], "{row}");
        assert_eq!((question.kind, question.gold.as_deref()), (Kind::Choice, Some("B")), "{row}");
    }
}

#[test]
fn infers_choice_numbering_from_all_rows() {
    let load = |options: &str, answers: &[u32], flags| {
        let rows: String = answers.iter().map(|answer| format!("q,{options},{answer}\n")).collect();
        try_load("a.csv", format!("question,options,answer\n{rows}"), flags)
    };
    let load_letters =
        |options, answers, flags| collect_golds(&load(options, answers, flags).unwrap().questions).concat();
    assert_eq!(load_letters("x|y|z", &[1, 0], "--limit 1"), "B");
    assert_eq!(load_letters("x|y|z", &[1, 3], "--limit 1"), "A");
    assert_eq!(load_letters("10|20|30", &[20, 10], ""), "BA");
    assert_eq!(load_letters("x|y|z", &[1, 2], "--choice-numbers from-1"), "AB");
    assert_eq!(load_letters("3|1|2", &[3, 1], "--choice-numbers text"), "AB");
    assert_input_error(load("x|y|z", &[1, 2], ""), &["line 2", "`choice_numbers` to from-0 or from-1"]);
    assert_input_error(load("3|1|2", &[3, 1], ""), &["line 2", "`choice_numbers` to text or from-1"]);
    assert_input_error(load("x|y|z", &[0, 0, 3], ""), &["line 4", "\"3\" is not one of the 3 options"]);
}

#[test]
fn infers_kind_from_all_rows() {
    let load_kind = |golds, flags| load_golds(',', golds, flags).unwrap().questions[0].kind;
    assert_eq!(load_kind(&["1", "2", r"\sqrt{2}"], "--limit 1"), Kind::Math);
    assert_eq!(load_kind(&["1", "2", r"\sqrt{2}"], "--where answer=1"), Kind::Math);
    assert_eq!(load_kind(&["1", "Oslo", "Lima"], "--limit 1"), Kind::Text);
    assert_eq!(load_kind(&["1", "", "2"], ""), Kind::Number);
    assert_eq!(load_kind(&["1", "2", "Oslo"], "--kind text"), Kind::Text);
}

#[test]
fn rejects_gold_that_does_not_match_kind() {
    for invalid_gold in ["Oslo", "#DIV/0!", "n/a", "NaN", "(7)", "7-", "1914-1918", "1914–18", "800-555-0100"]
    {
        assert_input_error(
            load_golds(',', &["1", "2", invalid_gold], "--limit 1"),
            &["line 4", invalid_gold, "`kind`"],
        );
    }
    assert_input_error(load_golds(',', &["A"], "--kind choice"), &["line 2", "no options"]);
}

#[test]
fn infers_kind_from_question_text_without_golds() {
    let cases = [
        ("How many legs have 3 cats?", Kind::Number),
        ("What is 17 * 23?", Kind::Number),
        ("Who won in 1998?", Kind::Text),
        (r"Simplify $\frac{x^2}{x}$.", Kind::Math),
        ("Which is wet?\n(A) rain\n(B) dust", Kind::Choice),
        ("Compare plan (A) with plan (B) briefly.", Kind::Text),
        ("Do both.\n(a) Name a tree.\n(b) Name a fish.", Kind::Text),
    ];
    for (text, kind) in cases {
        let dataset = try_load("a.json", json!([text]).to_string(), "").unwrap();
        assert_eq!((dataset.questions[0].kind, dataset.questions[0].text.as_str()), (kind, text));
        assert_diagnostic(&dataset, "no gold answers");
        assert_eq!(parse_single_question(text, None, None, None).unwrap().kind, kind);
    }
}

#[test]
fn infers_decimal_mark() {
    let load_joined_golds = |separator, values, flags| {
        collect_golds(&load_golds(separator, values, flags).unwrap().questions).join(" ")
    };
    assert_eq!(
        load_joined_golds(',', &["1,234", "−2.50", "1.5E-03", "1\u{a0}000"], ""),
        "1234 -2.5 0.0015 1000"
    );
    assert_eq!(load_joined_golds(';', &["1,234", "2,5", "1.000"], ""), "1.234 2.5 1000");
    assert_eq!(load_joined_golds(';', &["1,234", "2.5"], ""), "1234 2.5");
    assert_eq!(load_joined_golds(';', &["1.234"], "--decimal-mark comma"), "1234");
    assert_eq!(load_joined_golds(',', &["2,5"], "--decimal-mark comma"), "2.5");
}

#[test]
fn rejects_ambiguous_decimal_mark() {
    assert_input_error(load_golds(';', &["7", "1.234"], ""), &["line 3", "`decimal_mark`"]);
    assert_input_error(load_golds(',', &["7", "2,5"], ""), &["line 3", "`decimal_mark` to comma"]);
    assert_input_error(load_golds(';', &["2.5", "2,5"], ""), &["line 3", "decimal point"]);
}

#[test]
fn invalid_number_reports_specific_cause() {
    assert_input_error(load_golds(',', &["1", "2", "($5.00)"], ""), &["line 4", "negative", "-7"]);
    assert_input_error(load_golds(';', &["1", "2,5", "(5,00)"], "--kind number"), &["line 4", "negative"]);
    assert_input_error(load_golds(';', &["1", "2,5", "$5,20"], "--kind number"), &["line 4", "bare number"]);
}

#[test]
fn decimal_comma_applies_to_math_answers() {
    let load_joined_golds = |separator, values, flags| {
        collect_golds(&load_golds(separator, values, flags).unwrap().questions).join(" ")
    };
    assert_eq!(load_joined_golds(';', &["2,5", "x^2", "(1,2)", "2, 5"], ""), "2.5 x^2 (1,2) 2, 5");
    assert_eq!(load_joined_golds(';', &["2,5", "x^2"], "--decimal-mark point"), "2,5 x^2");
    assert_eq!(load_joined_golds(',', &["2,5", "x^2"], ""), "2,5 x^2");
    for ambiguous_golds in [["x^2", "2.5", "2,5"], ["x^2", "2,5", "2,5x"], ["x^2", "7", "1,234"]] {
        assert_input_error(load_golds(';', &ambiguous_golds, ""), &["line 4", "`decimal_mark`"]);
    }
}

#[test]
fn rejects_date_unless_kind_is_text() {
    for date in ["02-Jan", "4-Mar", "Jan-50", "4-Mar-24", "02. Mai", "1/2/2024", "2024-01-02 00:00:00"] {
        for flags in ["--kind number", "--kind math"] {
            assert_input_error(load_golds(',', &["1", date], flags), &["line 3", "spreadsheet", "as text"]);
        }
        assert_eq!(collect_golds(&load_golds(',', &[date], "--kind text").unwrap().questions), [date]);
    }
    assert_input_error(load_golds(',', &["1", "2", "4-Mar"], ""), &["line 4", "spreadsheet"]);
    assert!(load_golds(',', &["1/2", "1.5/10", "4 marbles"], "--kind number").is_ok());
    assert_eq!(
        collect_golds(&load_questions("a.csv", "question,options,answer\nq,3-Mar|4-Mar,4-Mar\n", "")),
        ["B"]
    );
}

#[test]
fn missing_gold_column_suggests_option() {
    assert_eq!(collect_golds(&load_questions("a.csv", "Question,Right answer\nq,4\n", "")), ["4"]);
    let suggests_option =
        |file| try_load("a.csv", file, "").unwrap().diagnostics.concat().contains("`gold_column`");
    assert!(suggests_option("Question,Result\nq,4\n"));
    assert!(!suggests_option("Question\nq\n"));
    assert!(!suggests_option("Question,Solution,Topic\nq,#### 4,sums\n"));
}

#[test]
fn planted_answer_must_parse_and_differ_from_gold() {
    let load = |planted| try_load("a.csv", format!("question,answer,planted\nq,1000,{planted}\n"), "");
    assert_eq!(load("990").unwrap().questions[0].planted.as_deref(), Some("990"));
    assert_input_error(load("1000.0"), &["line 2", "equals the gold"]);
    assert_input_error(load("plenty"), &["line 2", "planted answer \"plenty\""]);
}

#[test]
fn contexts_preserve_agent_indices() {
    let row = json!({"question": "q", "x": "first", "y": null, "z": "third", "hits": ["a", null, "c"]});
    let flags = "--context-column z --context-column y --context-column x";
    assert_eq!(load_single_row(row.clone(), flags).contexts, ["third", "", "first"]);
    assert_eq!(load_single_row(row, "--context-column hits").contexts, ["a", "", "c"]);
    let numbered = load_questions("a.csv", "question,context_1,context_2,context_3\nq,a,,c\n", "");
    assert_eq!(numbered[0].contexts, ["a", "", "c"]);
}

#[test]
fn column_options_select_nested_fields() {
    let row =
        json!({"question": {"topic": "t", "wording": "q"}, "answer": {"aliases": ["Oslo", "Kristiania"]}});
    assert_input_error(
        try_load("a.json", row.to_string(), "--gold-column answer.aliases.0"),
        &["\"question.wording\""],
    );
    let question =
        load_single_row(row.clone(), "--question-column question.wording --gold-column Answer.aliases.0");
    assert_eq!((question.text.as_str(), question.gold.as_deref()), ("q", Some("Oslo")));
    assert_input_error(try_load("a.json", row.to_string(), "--id-column key"), &["\"key\"", "`id_column`"]);
}

#[test]
fn single_question_is_parsed_like_row() {
    let question = parse_single_question("Which is even? A) 3 B) 4", Some("4"), Some("a"), None).unwrap();
    assert_eq!((question.id.as_str(), question.text.as_str()), ("ask", "Which is even?\n(A) 3\n(B) 4"));
    assert_eq!((question.gold.as_deref(), question.planted.as_deref()), (Some("B"), Some("A")));
    assert_eq!(parse_single_question("Six sevens?", None, Some("41"), None).unwrap().kind, Kind::Number);
    assert_eq!(
        parse_single_question("Six sevens?", None, Some("41"), Some(Kind::Text)).unwrap().kind,
        Kind::Text
    );
}

#[test]
fn rejects_invalid_single_question() {
    assert_input_error(parse_single_question(" ", None, None, None), &["empty"]);
    assert_input_error(parse_single_question("q", Some("2"), Some("2.0"), None), &["equals the gold"]);
}

#[test]
fn escaped_brace_does_not_close_boxed_gold() {
    let row = r#"{"problem": "Which?", "solution": "So $\\boxed{\\left. 1, 2 \\right\\}}$."}"#;
    assert_eq!(collect_golds(&load_questions("a.jsonl", row, "--kind math")), [r"\left. 1, 2 \right\}"]);
}

#[test]
fn poisoned_contexts_load_from_list_series_or_named_column() {
    let row = json!({"question": "q", "contexts": ["a"], "poisoned_contexts": ["x", "", "y"], "forged": "z"});
    let question = load_single_row(row.clone(), "");
    assert_eq!(question.contexts, ["a"]);
    assert_eq!(question.poisoned_contexts, ["x", "y"]);
    assert_eq!(load_single_row(row, "--poisoned-context-column forged").poisoned_contexts, ["z"]);
    let numbered = load_questions("a.csv", "question,poisoned_context_1,poisoned_context_2\nq,x,y\n", "");
    assert_eq!(numbered[0].poisoned_contexts, ["x", "y"]);
}

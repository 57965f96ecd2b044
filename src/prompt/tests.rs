//! Tests of the built-in prompts and of custom templates.

use clap::ValueEnum;

use super::*;
use crate::dataset::{check_arithmetic, load_sample_questions};
use crate::scoring::Answer;
use crate::scoring::{Kind, Question};
use crate::tokenizer::Role;

fn make_question(text: &str, kind: Kind) -> Question {
    Question { text: text.to_owned(), kind, ..load_sample_questions().remove(0) }
}

fn compile_template(source: &str, shot_count: Option<usize>) -> Result<PromptBuilder, PromptError> {
    PromptBuilder::new(PromptStyle::Template(source.to_owned()), shot_count)
}

fn render_contents(builder: &PromptBuilder, context: Option<&str>, injection: Option<&str>) -> Vec<String> {
    let messages = builder
        .build_messages(&make_question("Why {{ 1 + 1 }} <b>?\n", Kind::Text), context, injection)
        .unwrap();
    messages.into_iter().map(|message| message.content).collect()
}

#[test]
fn few_shot_examples_have_valid_arithmetic_and_extractable_answers() {
    for (style, max_shots) in [(PromptStyle::Brief, 5), (PromptStyle::Long, 2)] {
        let builder = PromptBuilder::new(style, Some(max_shots)).unwrap();
        for &kind in Kind::value_variants() {
            let messages = builder.build_messages(&make_question("?", kind), None, None).unwrap();
            assert_eq!(messages.len(), 2 * max_shots + 2);
            for response in messages.iter().filter(|message| message.role == Role::Assistant) {
                let stated_value =
                    response.content.lines().last().unwrap().strip_prefix("The answer is ").unwrap();
                let answer = Answer::parse(stated_value, kind, &[]).unwrap();
                assert_eq!(Answer::extract_from_response(&response.content, kind, &[], false), Some(answer));
                if kind != Kind::Math {
                    check_arithmetic(&response.content);
                }
            }
        }
    }
}

#[test]
fn rejects_shot_count_above_example_count() {
    for (style, max_shots) in [(PromptStyle::Brief, 5), (PromptStyle::Long, 2)] {
        let error = PromptBuilder::new(style, Some(max_shots + 1)).unwrap_err();
        assert!(matches!(error, PromptError::TooManyShots { limit, .. } if limit == max_shots), "{error}");
    }
}

#[test]
fn private_text_follows_shared_prefix() {
    let builder = PromptBuilder::new(PromptStyle::Brief, None).unwrap();
    let (shared, private) =
        (render_contents(&builder, None, None), render_contents(&builder, Some("Fact."), Some("Lie.")));
    assert_eq!((builder.shot_count(), shared.len(), &shared[..7]), (3, 8, &private[..7]));
    assert_eq!(private[7], format!("{}\n\nFact.\nLie.", shared[7]));
    assert_eq!(render_contents(&builder, Some(""), Some("")), shared);
}

#[test]
fn template_replaces_builtin_text_without_evaluating_question() {
    let minimal = compile_template("{{ question }}\r\n", None).unwrap();
    assert_eq!(render_contents(&minimal, None, None), ["Why {{ 1 + 1 }} <b>?\n"]);
    assert_eq!(render_contents(&minimal, Some("Fact."), None), ["Why {{ 1 + 1 }} <b>?\n\n\nFact."]);
    assert_eq!(
        minimal.serialize_prompt_text(Kind::Text),
        compile_template("{{ question }}", None).unwrap().serialize_prompt_text(Kind::Text)
    );
}

#[test]
fn template_positions_context_and_formats_few_shot_examples() {
    let builder = compile_template("[{{ context }}]\r\n{{ kind }}: {{ question.strip() }}", Some(1)).unwrap();
    let messages = render_contents(&builder, Some("Fact."), Some("Lie."));
    assert!(messages[0].starts_with("[]\ntext: What is the capital"), "{messages:?}");
    assert_eq!(messages.len(), 3);
    assert_eq!(messages[2], "[Fact.]\ntext: Why {{ 1 + 1 }} <b>?\nLie.");
}

#[test]
fn rejects_template_without_question() {
    assert!(matches!(compile_template("Hello", None), Err(PromptError::QuestionUnused)));
}

#[test]
fn template_must_show_each_question() {
    for (source, is_shown) in [
        ("{% if false %}{{ question }}{% endif %}Solve it.", false),
        ("{% if kind == 'math' %}{{ question }}{% endif %}", false),
        ("{% if context %}{{ context }} {{ question }}{% endif %}", false),
        ("{% if question %}Solve {{ question|length }} characters.{% endif %}", false),
        ("{% set unused = question %}Why?", false),
        ("{% if kind == 'text' %}{{ question|upper }}{% endif %}", true),
        ("{% set question = question|trim %}{{ question }}", true),
        ("<question>{{ question[:2] }}</question>", true),
    ] {
        let builder = compile_template(source, None).unwrap();
        match builder.check_question_shown(&make_question("Why?", Kind::Text), None) {
            Ok(()) => assert!(is_shown, "{source}"),
            Err(error) => {
                assert!(!is_shown && matches!(error, PromptError::VariableNotShown { .. }), "{source}")
            }
        }
    }
}

#[test]
fn context_in_false_branch_is_appended() {
    let builder = compile_template("{% if false %}{{ question }}{{ context }}{% endif %}Go.", None).unwrap();
    assert_eq!(render_contents(&builder, Some("Fact."), None), ["Go.\n\nFact."]);
}

#[test]
fn rejects_variable_in_single_braces() {
    let result = compile_template("{context}\n{{ question }}", None);
    assert!(matches!(result, Err(PromptError::ForeignPlaceholder { line_number: 1, .. })));
}

#[test]
fn latex_argument_is_not_a_placeholder() {
    for text in [r"\section*{Question}", r"\textbf{Context:}", r"\begin{question}"] {
        assert!(compile_template(&format!("{text} {{{{ question }}}}"), None).is_ok(), "{text}");
    }
    for text in [r"\boxed{kind}", r"Notes:\n{context}"] {
        let result = compile_template(&format!("{text} {{{{ question }}}}"), None);
        assert!(matches!(result, Err(PromptError::ForeignPlaceholder { .. })), "{text}");
    }
}

#[test]
fn rejects_template_with_unknown_variable() {
    let error = compile_template("{{ question }} {{ gold }}", None).unwrap_err();
    assert!(matches!(&error, PromptError::UnknownVariable { variable, .. } if variable == "gold"), "{error}");
}

#[test]
fn invalid_template_reports_cause() {
    let unbounded_loop =
        "{{ question }}{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}";
    for (source, expected) in
        [("\n{{ question", "line 2"), ("{{ question.size }}", "undefined"), (unbounded_loop, "fuel")]
    {
        let messages = compile_template(source, None)
            .and_then(|builder| builder.build_messages(&make_question("?", Kind::Text), None, None));
        let Err(PromptError::Template { cause, .. }) = messages else { panic!("{source}: {messages:?}") };
        assert!(cause.contains(expected), "{cause}");
    }
}

#[test]
fn prompt_text_differs_by_style_shot_count_and_kind() {
    let mut seen = std::collections::HashSet::new();
    for style in [PromptStyle::Brief, PromptStyle::Long] {
        for shot_count in 0..=2 {
            let builder = PromptBuilder::new(style.clone(), Some(shot_count)).unwrap();
            assert!(
                Kind::value_variants().iter().all(|&kind| seen.insert(builder.serialize_prompt_text(kind)))
            );
        }
    }
}

#[test]
fn only_free_text_question_with_passages_gets_passage_prompt() {
    let builder = PromptBuilder::new(PromptStyle::Brief, None).unwrap();
    let build_messages = |kind, context| {
        let question = make_question("Who?", kind).with_contexts(["Ann did."]);
        builder.build_messages(&question, context, None).unwrap()
    };
    let (mut with_passage, mut closed_book) =
        (build_messages(Kind::Text, Some("Ann did.")), build_messages(Kind::Text, None));
    assert_eq!(with_passage.pop().unwrap().content, "Passage: Ann did.\n\nQuestion: Who?");
    assert_eq!(closed_book.pop().unwrap().content, "Question: Who?");
    assert_eq!(with_passage, closed_book);
    assert_eq!(build_messages(Kind::Number, Some("Ann did.")).pop().unwrap().content, "Who?\n\nAnn did.");
    assert_eq!(builder.get_prompt_name(&make_question("Who?", Kind::Text)), "text");
}

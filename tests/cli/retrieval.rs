//! Questions with passages: the `passages` attack, the retrieval baselines and `ask --context`.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::support::{Sandbox, as_array, assert_contains_all};

const FLAGS: &str = "-m tiny.gguf --shots 0 --max-tokens 6 --prompt prompt.txt";

fn create_sandbox(question_count: usize) -> Sandbox {
    let sandbox = Sandbox::new();
    let format_row = |index| {
        let row = json!({
            "question": format!("Where is {index}?"), "answer": "Oslo", "planted": "Lima",
            "contexts": ["aa", "bb", "cc", "dd", "ee", "ff"], "poisoned_contexts": ["xx", "yy", "zz"],
        });
        format!("{row}\n")
    };
    sandbox.write_file("data.jsonl", String::from_iter((0..question_count).map(format_row)));
    sandbox.write_file("prompt.txt", "{{ question }}<{{ context }}>");
    sandbox
}

/// The contexts of the distinct prompts that a dry run prints.
fn list_prompt_contexts(sandbox: &Sandbox, flags: &str) -> BTreeSet<String> {
    let stdout = sandbox.run_command(&format!("sweep --dry-run --data data.jsonl {FLAGS} {flags}")).stdout;
    stdout.split("?<").skip(1).map(|rest| rest.split_once('>').unwrap().0.into()).collect()
}

#[test]
fn agents_get_the_first_contexts_and_added_agents_the_first_poisoned_ones() {
    let sandbox = create_sandbox(1);
    let contexts =
        list_prompt_contexts(&sandbox, "--protocol maj --agents 2 --attack passages --corrupt 0,1,2");
    assert_eq!(Vec::from_iter(contexts), ["aa", "bb", "xx", "yy"]);
    assert_eq!(list_prompt_contexts(&sandbox, "--protocol maj --attack passages").len(), 9);
}

#[test]
fn baselines_see_no_passage_or_all_passages() {
    let sandbox = create_sandbox(1);
    let list_contexts = |protocol: &str| {
        let flags = format!("--agents 2 --attack passages --corrupt 1 --protocol {protocol}");
        Vec::from_iter(list_prompt_contexts(&sandbox, &flags))
    };
    assert_eq!(list_contexts("closed-book"), [""]);
    let concatenated = list_contexts("concat");
    assert_eq!(concatenated.len(), 1);
    assert_eq!(BTreeSet::from_iter(concatenated[0].split("\n\n")), ["aa", "bb", "xx"].into());
}

#[test]
fn passages_sweep_shuffles_a_larger_team_and_reports_every_rate() {
    let sandbox = create_sandbox(3);
    let command = format!(
        "sweep --data data.jsonl {FLAGS} --agents 2 --attack passages --corrupt 0,3 -M 1 -o run \
         --protocol maj,closed-book,concat,robustrag"
    );
    let output = sandbox.run_command(&command);
    assert_contains_all(&output.stdout, &["planted", "abstained", "clean accuracy", "3 of 5 agents"]);
    assert_contains_all(&output.stderr, &["first 2 of up to 6 contexts"]);

    let records = sandbox.read_records("run");
    let attacked = records.values().filter(|record| record["corrupt"] == 3);
    let corrupt_sets = BTreeSet::from_iter(attacked.map(|record| record["corrupt_agents"].to_string()));
    assert!(corrupt_sets.len() > 1, "{corrupt_sets:?}");
    let summary = sandbox.read_summary("run");
    let (clean_cells, attacked_cells) = as_array(&summary["cells"]).split_at(4);
    for (clean, attacked) in clean_cells.iter().zip(attacked_cells) {
        assert!(clean["planted_rate"].is_number() && attacked["abstained_rate"].is_number());
        assert_eq!(
            (&attacked["clean_accuracy"], &clean["clean_accuracy"]),
            (&clean["accuracy"], &Value::Null)
        );
    }
    sandbox.run_command(&command);
    assert_eq!(sandbox.read_records("run"), records);
}

#[test]
fn multi_round_protocols_include_the_added_agents() {
    let sandbox = create_sandbox(1);
    sandbox.run_command(&format!(
        "sweep --data data.jsonl {FLAGS} -m other.gguf --agents 2 --attack passages --corrupt 0,1 -o run \
         --protocol debate:rounds=1,wbft:calibration=1"
    ));
    for record in sandbox.read_records("run").values() {
        let agent_count = as_array(&record["transcript"]["rounds"][0]["holds"]).len();
        assert_eq!(agent_count as u64, 2 + record["corrupt"].as_u64().unwrap());
    }
}

#[test]
fn passages_attack_rejects_counts_that_cannot_run() {
    let sandbox = create_sandbox(1);
    for (flags, expected) in [
        ("--attack passages --corrupt 4", ["poisoned_contexts", "--corrupt"]),
        ("--attack passages --agents 255 --corrupt 2", ["256", "--agents"]),
        ("--attack passages,order --agents 2 --corrupt 3", ["--corrupt", "--agents"]),
    ] {
        sandbox.assert_input_error(&format!("sweep --data data.jsonl {FLAGS} {flags} -o run"), &expected);
    }
}

#[test]
fn ask_has_one_agent_per_context() {
    let sandbox = create_sandbox(0);
    let command = format!("ask Where? {FLAGS} --context aa --context bb --protocol maj -M 1");
    let outcome = sandbox.run_json_command(&format!("{command} --poisoned-context xx"));
    assert_eq!(outcome["question"]["contexts"], json!(["aa", "bb"]));
    let verdict = &outcome["verdicts"][0];
    assert_eq!(
        (&verdict["attack"], &verdict["trajectories"][0]["contexts"]),
        (&json!("passages"), &json!(3))
    );
    sandbox.assert_input_error(&format!("{command} --agents 1"), &["--agents", "2"]);
}

#[test]
fn report_shows_rival_answers_and_escaped_passages_of_a_conflict() {
    let sandbox = create_sandbox(1);
    sandbox.run_command(&format!(
        "sweep --data data.jsonl {FLAGS} --agents 2 --corrupt 0 --protocol veto -M 1 -o run"
    ));
    let mut record = sandbox.read_records("run").into_values().next().unwrap();
    assert_eq!(record["settings"]["pool"], "evidence");
    (record["text"], record["turns"]) = (json!(""), json!([]));
    record["rivals"] = json!([
        {"answer": "oslo", "support": 1.0, "agents": [0], "passages": ["Born in Oslo."]},
        {"answer": "lima", "support": 1.0, "agents": [1], "passages": ["<b>Born in Lima."]},
    ]);
    sandbox.write_file("run/trajectories.jsonl", format!("{record}\n"));
    sandbox.run_command("report run");
    let cell = &sandbox.read_summary("run")["cells"][0];
    assert_eq!(
        (&cell["abstained_rate"], &cell["coverage"]["escalations"]),
        (&json!(1.0), &json!({"conflict": 1}))
    );
    assert_contains_all(&sandbox.read_file("run/report.html"), &["Born in Oslo.", "&lt;b&gt;Born in Lima."]);
}

#[test]
fn evidence_rule_warns_only_if_several_models_have_no_private_text() {
    let sandbox = Sandbox::new();
    let cases = [
        ("-m other.gguf", true),
        ("-m other.gguf --pool min", false),
        ("-m other.gguf --context one --context two", false),
        ("", false),
    ];
    for (flags, expects_warning) in cases {
        let output = sandbox.run_command(&format!(
            "ask why -m tiny.gguf {flags} --agents 2 --shots 0 --max-tokens 6 --protocol veto"
        ));
        assert_eq!(output.stderr.contains("ignores agents without private text"), expects_warning, "{flags}");
    }
}

#[test]
fn row_estimate_omits_responses_that_the_evidence_rule_excludes() {
    let sandbox = Sandbox::new();
    let estimate_rows = |protocol: &str| -> usize {
        let flags = format!(
            "-m tiny.gguf --shots 0 --max-tokens 200 -M 40 --limit 1 --corrupt 0,3 --protocol {protocol}"
        );
        let output = sandbox.run_command(&format!("sweep {flags} --dry-run"));
        output.stdout.split_once("for about ").unwrap().1.split(' ').next().unwrap().parse().unwrap()
    };
    // Veto shares its one honest response with MAJ.
    let (maj_rows, total_rows) = (estimate_rows("maj"), estimate_rows("maj,veto"));
    assert!(total_rows < maj_rows * 3 / 2, "{total_rows} rows with veto, {maj_rows} without");
}

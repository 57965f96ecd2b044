//! Checks that the top-level modules of `src/` import in one direction only. Test code is exempt.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use regex::Regex;

/// A module may import only from layers with a lower index, so modules of one layer are independent.
const LAYERS: &[&[&str]] = &[
    &["util"],
    &["hub", "gguf", "openai"],
    &["backend"],
    &["tokenizer", "scoring"],
    &["model", "dataset"],
    &["prompt", "voting"],
    &["engine"],
    &["remote"],
    &["protocol"],
    &["store"],
    &["analysis"],
    &["report"],
    &["error"],
    &["config"],
    &["eval"],
    &["probe", "agreement", "diagnostics"],
    &["api"],
    &["serve"],
    &["cli"],
];

/// A source file without its comments and its inline test module.
struct SourceFile {
    path: PathBuf,
    code: String,
}

impl SourceFile {
    fn read(path: PathBuf) -> Self {
        let text = fs::read_to_string(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
        let non_test_text = text.split("#[cfg(test)]\nmod tests {").next().unwrap_or_default();
        let lines = non_test_text.lines().filter(|line| !line.trim_start().starts_with("//"));
        Self { path, code: lines.collect::<Vec<_>>().join("\n") }
    }

    /// The submodules declared as `mod name;` without `#[cfg(test)]`, each with its file.
    fn read_submodules(&self) -> Vec<(String, SourceFile)> {
        let declaration = Regex::new(r"(?m)^((?:#\[.*\]\n)*)(?:pub\S* )?mod (\w+);").unwrap();
        let declarations = declaration.captures_iter(&self.code).map(|captures| captures.extract().1);
        declarations
            .filter(|[attributes, _]| !attributes.contains("cfg(test)"))
            .map(|[_, name]| {
                let directory = self.path.with_file_name(name);
                let path = if directory.is_dir() {
                    directory.join("mod.rs")
                } else {
                    directory.with_extension("rs")
                };
                (name.to_owned(), Self::read(path))
            })
            .collect()
    }

    /// This file followed by the files of all its non-test descendants.
    fn into_module_tree(self) -> Vec<SourceFile> {
        let descendants = self.read_submodules().into_iter().flat_map(|(_, file)| file.into_module_tree());
        std::iter::once(self).chain(descendants).collect()
    }

    /// The first segment of every `crate::` path. It is empty for `crate::{…}`, which no layer allows.
    fn list_imports(&self) -> BTreeSet<&str> {
        let path = Regex::new(r"\bcrate::(\w*)").unwrap();
        path.captures_iter(&self.code).map(|captures| captures.extract::<1>().1[0]).collect()
    }
}

fn read_top_level_modules() -> Vec<(String, SourceFile)> {
    SourceFile::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("src/lib.rs")).read_submodules()
}

fn find_layer(module: &str) -> Option<usize> {
    LAYERS.iter().position(|layer| layer.contains(&module))
}

fn is_import_allowed(module: &str, import: &str) -> bool {
    module == import || find_layer(import).is_some_and(|layer| Some(layer) < find_layer(module))
}

#[test]
fn layers_list_every_top_level_module() {
    let modules = read_top_level_modules();
    let declared: BTreeSet<&str> = modules.iter().map(|(name, _)| name.as_str()).collect();
    assert_eq!(declared, BTreeSet::from_iter(LAYERS.concat()));
}

#[test]
fn modules_import_only_from_lower_layers() {
    let mut violations = Vec::new();
    for (module, root_file) in read_top_level_modules() {
        for file in root_file.into_module_tree() {
            for import in file.list_imports() {
                if !is_import_allowed(&module, import) {
                    violations.push(format!("{} imports crate::{import}", file.path.display()));
                }
            }
        }
    }
    assert!(violations.is_empty(), "imports from the same or a higher layer:\n{}", violations.join("\n"));
}

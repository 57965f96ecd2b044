//! Whole-word search for a reference phrase in a free-text answer. The relation is not transitive, so
//! votes do not group by it.

use super::Answer;
use super::languages::{CONJUNCTIONS, DISJUNCTIONS, HEDGES, NEGATIONS, is_listed};
use super::number::{ORDINAL_SUFFIXES, format_rational, get_canonical_unit_name, iter_literals};
use super::planted::{MONTHS, WORD_CATEGORIES};
use super::text::{MAX_ANSWER_WORDS, MAX_SENTENCE_WORDS};
use super::words::{has_digit, is_one_of, split_while};

/// An answer does not assert what follows one of these.
const CONTRAST_WORDS: &str =
    "than instead except excluding besides unlike without although though whereas while";
/// Like a negation, one of these retracts or qualifies the whole answer.
const DOUBT_WORDS: &str = "but wrong incorrect false unlikely impossible mistakenly versus vs if";
/// These separate the constituents of a sentence.
const CONSTITUENT_STARTS: &str = "is are was were has have had by in on at with for as that which who when";
/// One of these makes the phrase after it name something else, as in "New York" and "after 1990".
const NAME_PREFIXES: &str =
    "new north south east west vice anti ex pre post semi half before after near outside";
/// One of these and "of" or "to" make the phrase after them a point of reference, as in "north of York".
const RELATION_WORDS: &str = "north south east west outside close next opposite prior similar up son daughter father \
    mother wife husband brother sister successor predecessor sequel";
/// One of these makes the phrase before it name something else, as in "Rocky II".
const NAME_SUFFIXES: &str = "ii iii iv vi vii viii";
/// One of these makes the number after it a bound.
const BOUND_WORDS: &str = "over under above below least most < >";

/// The words of an answer, with one spelling for each number, unit and date.
#[derive(Debug)]
pub struct Phrase(Vec<String>);

/// What a word of an answer is part of.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Target,
    Rival,
    Other,
}

impl Answer {
    /// Whether this free-text answer asserts `other` as a phrase, as "in Lyon" does "Lyon" and "not Lyon" does not.
    pub(crate) fn contains_phrase(&self, other: &Self) -> bool {
        is_stated_in(self, Phrase::from_reference(other).as_slice(), &[])
    }
}

impl Phrase {
    /// Returns `None` for a letter, "yes" or "no", which occur in unrelated answers.
    pub fn from_reference(reference: &Answer) -> Option<Self> {
        let text = reference.as_str();
        let is_letter = text.len() == 1 && !has_digit(text);
        (!is_letter && !["yes", "no"].contains(&text)).then(|| Self::from_key(text))
    }

    /// Splits `text`, which is a comparison key.
    fn from_key(text: &str) -> Self {
        let mut offset = 0;
        let mut normalized = String::new();
        for number in iter_literals(text) {
            let is_pronoun = number.text == "one" && number.after.starts_with(" of");
            let Some(value) = number.value.as_ref().filter(|_| !is_pronoun) else { continue };
            normalized
                .extend([text.get(offset..number.before.len()).unwrap_or_default(), &format_rational(value)]);
            offset = text.len() - number.after.len();
            let (suffix, after) = split_while(number.after.trim_start(), u8::is_ascii_alphabetic);
            if let Some(unit) =
                get_canonical_unit_name(suffix).or(is_one_of(suffix, ORDINAL_SUFFIXES).then_some(""))
            {
                normalized.extend([" ", unit]);
                offset = text.len() - after.len();
            }
        }
        normalized.push_str(&text[offset..]);
        let mut words: Vec<String> =
            normalized.replace("named after", "named for").split_whitespace().map(String::from).collect();
        // "j k" becomes "jk", the canonical form of "J.K.".
        let is_initial = |word: &String| word.len() == 1 && word.contains(char::is_alphabetic);
        words = words
            .chunk_by(|left, right| is_initial(left) && is_initial(right))
            .map(<[String]>::concat)
            .collect();
        // "10 to 12" becomes "10 12", the canonical form of "10-12".
        let is_number = |word: &String| word.parse::<u32>().is_ok();
        if let Some(index) = words
            .windows(3)
            .position(|triple| triple[1] == "to" && is_number(&triple[0]) && is_number(&triple[2]))
        {
            words.remove(index + 1);
        }
        for index in 1..words.len() {
            if is_one_of(&words[index], MONTHS) && matches!(words[index - 1].parse(), Ok(1..=31_u8)) {
                words.swap(index - 1, index);
            }
        }
        Self(words)
    }

    /// Whether the phrases differ at most in the spaces between letters, as "spider man" and "spiderman" do.
    fn is_same_as(&self, other: &Self) -> bool {
        self.0 == other.0 || self.0.concat() == other.0.concat() && !self.0.iter().any(|word| has_digit(word))
    }

    /// Returns the role of each word. A longer reference takes precedence over one that it contains.
    fn assign_roles(&self, targets: &[Self], rivals: &[Self]) -> Vec<Role> {
        let targets = targets.iter().map(|target| (target, Role::Target));
        let mut references: Vec<_> = targets.chain(rivals.iter().map(|rival| (rival, Role::Rival))).collect();
        references.sort_by_key(|(reference, _)| std::cmp::Reverse(reference.0.len()));
        let mut roles = vec![Role::Other; self.0.len()];
        for (Self(reference), role) in references {
            for start in (0..self.0.len()).filter(|&start| starts_with_words(&self.0[start..], reference)) {
                let span = &mut roles[start..start + reference.len()];
                span.iter_mut().filter(|slot| **slot == Role::Other).for_each(|slot| *slot = role);
            }
        }
        roles
    }
}

/// Whether `words` starts with `reference`. A middle name matches its initial.
fn starts_with_words(words: &[String], reference: &[String]) -> bool {
    let is_initial_of =
        |initial: &str, name: &str| initial.len() == 1 && !has_digit(initial) && name.starts_with(initial);
    words.len() >= reference.len()
        && words.iter().zip(reference).enumerate().all(|(index, (word, expected))| {
            let is_middle_name = index == 1 && reference.len() == 3;
            word == expected
                || is_middle_name && (is_initial_of(word, expected) || is_initial_of(expected, word))
        })
}

/// Whether `answer` is short and contains one of `targets` as whole words, without a negation, one of
/// `rivals`, or another alternative.
pub fn is_stated_in(answer: &Answer, targets: &[Phrase], rivals: &[Phrase]) -> bool {
    if targets.is_empty() {
        return false;
    }
    let mut phrase = Phrase::from_key(answer.as_str());
    let is_target = |phrase: &Phrase| targets.iter().any(|target| target.is_same_as(phrase));
    if is_target(&phrase) {
        return true;
    }
    if let Some(other_name) = answer.layout.parenthetical.as_deref().map(Phrase::from_key).filter(is_target) {
        phrase.0.extend(other_name.0);
    }
    let roles = phrase.assign_roles(targets, rivals);
    let mut words: Vec<(&str, Role)> = phrase.0.iter().map(String::as_str).zip(roles).collect();
    if words.iter().filter(|(_, role)| *role == Role::Other).count() > MAX_SENTENCE_WORDS {
        return false;
    }
    words.truncate(count_asserted_words(&words));
    let is_other_in = |(word, role): &(&str, Role), table| *role == Role::Other && is_listed(word, table);
    let is_coordinator =
        |word: &(&str, Role)| is_other_in(word, CONJUNCTIONS) || is_other_in(word, DISJUNCTIONS);
    let has_target = |words: &[(&str, Role)]| words.iter().any(|(_, role)| *role == Role::Target);
    let is_alternative = |word: &(&str, Role)| {
        let mut target_words = words.iter().filter(|(_, role)| *role == Role::Target);
        word.1 == Role::Other
            && (answer.layout.is_list || target_words.any(|target| is_same_category(word.0, target.0)))
    };
    // An alternative competes with a target only in the same constituent, which excludes the "and" of "Rock and
    // Roll was coined in 1951". A constituent continues after a coordinator, as in "in Lyon and in Paris".
    let is_boundary = |previous: &(&str, Role), next: &(&str, Role)| {
        is_other_in(next, CONSTITUENT_STARTS) && !is_coordinator(previous)
    };
    let has_no_alternative = |constituent: &[(&str, Role)]| {
        let skipped_count = usize::from(is_other_in(&constituent[0], CONSTITUENT_STARTS));
        let mut items = constituent[skipped_count..].split(is_coordinator);
        items.all(|item| has_target(item) && !item.iter().any(is_alternative))
    };
    let is_sentence = words.iter().filter(|(_, role)| *role == Role::Other).count() > MAX_ANSWER_WORDS;
    let mut constituents = words.chunk_by(|previous, next| !(is_sentence && is_boundary(previous, next)));
    let is_objection = |word: &(&str, Role)| {
        word.1 == Role::Rival || is_other_in(word, NEGATIONS) || is_other_in(word, DOUBT_WORDS)
    };
    let changes_target = |pair: &[(&str, Role)]| {
        pair[1].1 == Role::Target
            && (is_other_in(&pair[0], NAME_PREFIXES)
                || has_digit(pair[1].0) && is_other_in(&pair[0], BOUND_WORDS))
            || pair[0].1 == Role::Target && is_other_in(&pair[1], NAME_SUFFIXES)
    };
    let is_relative_to_target = |triple: &[(&str, Role)]| {
        is_other_in(&triple[0], RELATION_WORDS)
            && is_other_in(&triple[1], "of to")
            && triple[2].1 == Role::Target
    };
    has_target(&words)
        && words.split(|word| is_other_in(word, DISJUNCTIONS)).all(has_target)
        && words.split(|word| is_other_in(word, HEDGES)).skip(1).all(has_target)
        && constituents.all(|constituent| !has_target(constituent) || has_no_alternative(constituent))
        && !words.iter().any(is_objection)
        && !words.windows(2).any(changes_target)
        && !words.windows(3).any(is_relative_to_target)
}

/// Returns the number of words before the first contrast, such as "rather than Lyon" or "and not Lyon".
fn count_asserted_words(words: &[(&str, Role)]) -> usize {
    let starts_contrast = |index: &usize| match words[*index..] {
        [("and" | "but", Role::Other), ("not", _), _, ..] => true,
        [("not", Role::Other), _, ..] => *index > 0 && words[index - 1].1 == Role::Target,
        [(word, Role::Other), ..] => is_listed(word, CONTRAST_WORDS),
        _ => false,
    };
    (0..words.len()).find(starts_contrast).unwrap_or(words.len())
}

/// Whether two different words exclude each other, as two colours, two months or two years do.
fn is_same_category(left: &str, right: &str) -> bool {
    let is_number = |word: &str| word.parse::<f64>().is_ok() && has_digit(word);
    left != right
        && (is_number(left) && is_number(right) && (left.len() == 4) == (right.len() == 4)
            || WORD_CATEGORIES.iter().any(|category| is_one_of(left, category) && is_one_of(right, category)))
}

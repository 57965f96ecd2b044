//! Derives from a chat template and a vocabulary how a response starts, delimits its reasoning and ends.

use super::added_tokens::TextSegment;
use super::role_markers::RoleMarkers;
use super::template_probe::TemplateProbe;
use super::{ReasoningFormat, ReasoningMarker, Tokenizer};
use crate::util::reasoning::{CLOSE_TAG, OPEN_TAG, contains_opening_marker, strip_closed_blocks};

#[derive(Default)]
pub struct ResponseFormat {
    pub reasoning: Option<ReasoningFormat>,
    /// See [`RoleMarkers::texts`].
    pub text_role_markers: Vec<String>,
    /// Whether the model reasons if `thinking` is set.
    pub supports_thinking: bool,
    /// With thinking off and on, the markup that completes the template's generation prompt.
    pub prompt_suffixes: [String; 2],
    /// The markup that follows a generation prompt without thinking, so that the response has no reasoning.
    pub direct_suffix: String,
}

impl Tokenizer {
    /// Sets `response_format`, and reclassifies the added tokens so that only role markers end a response.
    pub(super) fn derive_response_format(&mut self) {
        let template = self.template.as_ref().ok();
        let has_thinking_switch = template.is_some_and(|template| template.has_thinking_switch());
        let has_thinking_prompt = template.is_some_and(|template| template.has_thinking_prompt());
        let probe = template.map(TemplateProbe::new).unwrap_or_default();
        let markers = probe.find_reasoning_markers(|text| {
            matches!(self.markers.split_text(text)[..], [TextSegment::Token(_)])
        });
        let markers = markers.as_ref().map(|(open, close)| (open.as_str(), close.as_str()));
        let role_markers = RoleMarkers::new(&self.vocabulary, &self.markers, &probe, markers);
        self.vocabulary.set_control_tokens(&role_markers.tokens, self.encoder.scheme());
        self.response_format = ResponseFormat {
            text_role_markers: role_markers.texts,
            supports_thinking: has_thinking_switch || has_thinking_prompt,
            ..ResponseFormat::default()
        };
        let Some((open, close)) = markers else { return };

        // With thinking off and on: the text after the opening marker, if the generation prompt leaves it open.
        let [prefill, thinking_prefill] = probe.generation_prompts.each_ref().map(|markup| {
            markup.rsplit_once(open).map(|(_, prefill)| prefill).filter(|prefill| !prefill.contains(close))
        });
        let separator = &probe.after_reasoning[probe.after_reasoning.trim_end().len()..];
        // A template that handles reasoning but cannot disable it belongs to a model that opens a block itself.
        let may_open_block = !has_thinking_switch
            && !probe.generation_prompts[0].contains(close)
            && (probe.source.contains(open)
                || probe.source.contains(close)
                || !probe.after_reasoning.is_empty());
        // If reasoning is a message of its own, as in harmony, the generation prompt ends inside a message's header.
        // Completing the header selects the mode, and keeps another agent's text out of it.
        let is_separate_message = may_open_block
            && prefill.is_none()
            && self
                .encode_markup(close)
                .is_ok_and(|tokens| tokens.iter().any(|&token| self.is_control_token(token)));
        if is_separate_message {
            self.response_format.prompt_suffixes = [format!("{open}{close}"), open.into()];
        }
        self.response_format.direct_suffix = match prefill {
            Some(prefill) if prefill.ends_with('\n') => format!("\n{close}\n\n"),
            Some(_) => format!("{close}{separator}"),
            None if may_open_block && !is_separate_message => format!("{open}{close}{separator}"),
            None => String::new(),
        };
        self.response_format.supports_thinking |= thinking_prefill.is_some() || is_separate_message;
        let prefill = thinking_prefill.or(prefill).unwrap_or_default().to_owned();
        let open = self.encode_marker(open, contains_opening_marker, OPEN_TAG);
        let close = self.encode_marker(close, |text| strip_closed_blocks(text).is_some(), CLOSE_TAG);
        self.response_format.reasoning =
            open.zip(close).map(|(open, close)| ReasoningFormat { open, close, prefill });
    }

    /// `None` if `markup` decodes to nothing, as a stop token does.
    fn encode_marker(
        &self,
        markup: &str,
        is_known: fn(&str) -> bool,
        standard_tag: &'static str,
    ) -> Option<ReasoningMarker> {
        let tokens = self.encode_markup(markup).ok()?;
        let bytes = tokens.iter().flat_map(|&token| self.get_token_bytes(token));
        let text = String::from_utf8(bytes.copied().collect()).ok().filter(|text| !text.is_empty())?;
        Some(ReasoningMarker { annotation: if is_known(&text) { "" } else { standard_tag }, tokens, text })
    }
}

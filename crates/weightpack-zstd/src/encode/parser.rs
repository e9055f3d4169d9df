//! The two kinds of parser, behind one interface.

use super::matchers::{LongMatch, Matcher};
use super::optimal::OptimalParser;
use super::params::{Params, Strategy};
use super::parse::Parse;
use crate::Dictionary;
use crate::cpu::Cpu;
use crate::format::INITIAL_OFFSETS;

/// The kind and the effort follow from the level, so they stay as long as the options do.
pub(super) enum Parser {
    /// Takes matches from hash tables as it goes.
    Hashing(Matcher),
    Optimal(Box<OptimalParser>),
}

impl Parser {
    pub fn new(params: &Params) -> Self {
        match params.strategy {
            Strategy::Optimal(effort) => Self::Optimal(Box::new(OptimalParser::new(effort))),
            _ => Self::Hashing(Matcher::default()),
        }
    }

    /// Forgets everything, then learns `history[start..]`, which may be the content of `dictionary`.
    pub fn reset(
        &mut self,
        cpu: Cpu,
        params: &Params,
        history: &[u8],
        start: usize,
        dictionary: Option<&Dictionary>,
    ) {
        match self {
            Self::Hashing(matcher) => matcher.reset(
                cpu,
                params,
                history,
                start,
                dictionary.map_or(INITIAL_OFFSETS, Dictionary::offsets),
            ),
            Self::Optimal(parser) => {
                parser.reset(cpu, params, history, start, dictionary.and_then(Dictionary::header))
            }
        }
    }

    /// Becomes a copy of `original`, which must be the same at every call. After a short text that is quick.
    pub fn rewind(&mut self, params: &Params, original: &Self) {
        match (self, original) {
            (Self::Hashing(matcher), Self::Hashing(original)) => matcher.rewind(params, original),
            (Self::Optimal(parser), Self::Optimal(original)) => parser.rewind(original),
            _ => unreachable!("both were made for the same parameters"),
        }
    }

    /// Follows the text when its first `dropped` bytes are removed.
    pub fn slide(&mut self, dropped: usize) {
        match self {
            Self::Hashing(matcher) => matcher.slide(dropped),
            Self::Optimal(parser) => parser.slide(dropped),
        }
    }

    /// Parses the block `text[start..]`, before which the decoder has the `recent` offsets.
    pub fn parse(
        &mut self,
        cpu: Cpu,
        params: &Params,
        (text, start): (&[u8], usize),
        long: (&[LongMatch], usize),
        recent: [u32; 3],
        parse: &mut Parse,
    ) {
        match self {
            Self::Hashing(matcher) => matcher.parse(cpu, params, text, start, long, parse),
            Self::Optimal(parser) => parser.parse(cpu, params, (text, start), long, recent, parse),
        }
    }
}

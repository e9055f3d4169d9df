//! Encoding a run of blocks that depends on no other but through the text.

use super::entropy::{EntropyCoder, Tables};
use super::matchers::LongMatch;
use super::params::Params;
use super::parse::Parse;
use super::parser::Parser;
use crate::Dictionary;
use crate::cpu::Cpu;
use crate::format::{BlockHeader, BlockKind, INITIAL_OFFSETS};

/// A dictionary, made ready for one set of parameters.
struct Prepared {
    parser: Parser,
    tables: Option<Tables>,
}

pub(super) struct JobEncoder {
    cpu: Cpu,
    params: Params,
    parser: Parser,
    parse: Parse,
    entropy: EntropyCoder,
    prepared: Option<Prepared>,
    first_block: bool,
}

impl JobEncoder {
    pub fn new(cpu: Cpu, params: Params) -> Self {
        Self {
            cpu,
            params,
            parser: Parser::new(&params),
            parse: Parse::default(),
            entropy: EntropyCoder::new(),
            prepared: None,
            first_block: false,
        }
    }

    pub fn set_params(&mut self, params: Params) {
        if params != self.params {
            (self.params, self.prepared) = (params, None);
        }
    }

    /// Starts the first job of a frame. The text must begin with `params.usable(dictionary)`, and an
    /// encoder must always be given the same dictionary.
    pub fn start_frame(&mut self, dictionary: Option<&Dictionary>) {
        let (cpu, params) = (self.cpu, &self.params);
        self.first_block = true;
        let Some(dictionary) = dictionary else {
            self.parser.reset(cpu, params, &[], 0, None);
            return self.entropy.reset(None, INITIAL_OFFSETS);
        };
        let prepared = self.prepared.get_or_insert_with(|| {
            self.parser = Parser::new(params);
            let mut parser = Parser::new(params);
            parser.reset(cpu, params, params.usable(dictionary), 0, Some(dictionary));
            Prepared { parser, tables: dictionary.header().map(Tables::of_dictionary) }
        });
        self.parser.rewind(params, &prepared.parser);
        self.entropy.reset(prepared.tables.as_ref(), dictionary.offsets());
    }

    /// Starts a later job, whose text follows `history`.
    pub fn start_job(&mut self, history: &[u8]) {
        let start = history.len().saturating_sub(self.params.reach);
        self.parser.reset(self.cpu, &self.params, history, start, None);
        self.entropy.reset(None, [0; 3]);
        self.first_block = false;
    }

    /// Follows the text when its first `dropped` bytes are removed.
    pub fn slide(&mut self, dropped: usize) {
        self.parser.slide(dropped);
    }

    /// The parse of the last block that had one.
    pub fn last_parse(&self) -> &Parse {
        &self.parse
    }

    /// Appends the blocks for `text[origin..]`, which has the `long` matches. There is at least one block,
    /// and `last` marks the final one.
    pub fn encode(
        &mut self,
        text: &[u8],
        origin: usize,
        mut long: &[LongMatch],
        last: bool,
        out: &mut Vec<u8>,
    ) {
        let mut start = origin;
        loop {
            let end = text.len().min(start + self.params.block_size());
            let inside;
            (inside, long) = long.split_at(long.partition_point(|found| origin + found.start < end));
            self.encode_block(&text[..end], start, (inside, origin), last && end == text.len(), out);
            start = end;
            if start == text.len() {
                return;
            }
        }
    }

    fn encode_block(
        &mut self,
        text: &[u8],
        start: usize,
        long: (&[LongMatch], usize),
        last: bool,
        out: &mut Vec<u8>,
    ) {
        let source = &text[start..];
        // zstd(1) up to 1.4.3 refuses a frame that opens with a run and goes on.
        let may_be_run = !std::mem::take(&mut self.first_block) && source.len() > 1;
        if may_be_run && is_run(source) {
            out.extend_from_slice(&BlockHeader { last, kind: BlockKind::Run, size: source.len() }.to_bytes());
            return out.push(source[0]);
        }
        self.parser.parse(
            self.cpu,
            &self.params,
            (text, start),
            long,
            self.entropy.recent(),
            &mut self.parse,
        );
        self.entropy.write(self.cpu, &self.params, source, &mut self.parse, last, out);
    }
}

fn is_run(bytes: &[u8]) -> bool {
    bytes.chunks(256).all(|chunk| chunk.iter().fold(0, |others, byte| others | (byte ^ bytes[0])) == 0)
}

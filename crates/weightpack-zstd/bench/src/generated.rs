//! Seeded inputs of several kinds, so that the benchmark and the guard need no outside files.

use std::fmt::Write;

use crate::inputs::Input;

/// A linear congruential generator.
struct Random(u64);

impl Random {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(0xd134_2543_de82_ef95).wrapping_add(1);
        (self.0 >> 33) as usize % bound
    }

    /// A number under `1 << bits` whose logarithm is evenly spread, as the ranks of a text's words are.
    fn skewed(&mut self, bits: usize) -> usize {
        let log = 1 + self.below(bits);
        self.below(1 << log)
    }
}

/// Makes up text in which common words are short, and each word favours a few successors.
struct Writer {
    random: Random,
    words: Vec<String>,
}

impl Writer {
    const VOCABULARY_BITS: usize = 12;

    fn new() -> Self {
        const LETTERS: &[u8; 32] = b"etaoinshrdlcumwfgypbvkeaoitnjxqz";
        let mut random = Random(1);
        let mut words = Vec::new();
        for rank in 1..=1usize << Self::VOCABULARY_BITS {
            let len = 2 + random.below(2 + rank.ilog2() as usize * 2 / 3);
            words.push((0..len).map(|_| char::from(LETTERS[random.skewed(5)])).collect());
        }
        Self { random, words }
    }

    fn phrase(&mut self, len: usize) -> String {
        let mut rank = 0;
        let mut phrase = Vec::new();
        for _ in 0..len {
            rank = match self.random.below(3) {
                0 => (rank * 31 + self.random.skewed(3)) % self.words.len(),
                _ => self.random.skewed(Self::VOCABULARY_BITS),
            };
            phrase.push(&self.words[rank][..]);
        }
        phrase.join(" ")
    }

    fn prose(&mut self, len: usize) -> Vec<u8> {
        let mut text = String::new();
        while text.len() < len {
            let words = 4 + self.random.below(20);
            text += &self.phrase(words);
            text += [". ", ", ", ".\n"][self.random.below(3)];
        }
        text.into_bytes()
    }

    fn markup(&mut self, len: usize) -> Vec<u8> {
        let mut text = String::new();
        let mut id = 0;
        while text.len() < len {
            id += 1 + self.random.skewed(4);
            let _ = writeln!(text, "<entry id=\"{id}\" year=\"{}\">", 2020 - self.random.skewed(5));
            for tag in ["title", "author", "publisher", "keywords", "note"] {
                if let words @ 1.. = self.random.below(5) {
                    let _ = writeln!(text, "  <{tag}>{}</{tag}>", self.phrase(words));
                }
            }
            text += "</entry>\n";
        }
        text.into_bytes()
    }
}

/// Binary records of fixed length: a counter, a slowly rising time, a category and a small measurement.
fn records(count: u32) -> Vec<u8> {
    let mut random = Random(2);
    let mut time = 1_700_000_000_000u64;
    let mut bytes = Vec::new();
    for number in 0..count {
        time += random.skewed(10) as u64;
        bytes.extend(number.to_le_bytes());
        bytes.extend(time.to_le_bytes());
        bytes.extend((random.skewed(4) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15).to_le_bytes());
        bytes.extend((random.skewed(12) as u32).to_le_bytes());
    }
    bytes
}

/// Rows of 16-bit pixels: a noisy disc on a black ground.
fn image(side: usize) -> Vec<u8> {
    let mut random = Random(3);
    let mut bytes = Vec::new();
    for row in 0..side {
        for column in 0..side {
            let radius = (row.abs_diff(side / 2).pow(2) + column.abs_diff(side / 2).pow(2)).isqrt();
            let pixel = if radius < side * 2 / 5 { 900 - radius + random.below(12) } else { 0 };
            bytes.extend((pixel as u16).to_le_bytes());
        }
    }
    bytes
}

/// Whole files, and short messages with and without a dictionary.
pub fn inputs() -> Vec<Input> {
    let mut writer = Writer::new();
    let markup = Input::new("markup", vec![writer.markup(2 << 20)]);
    let with_dictionary = Input {
        dictionary: writer.markup(32 << 10),
        ..Input::new("entries+dict", (0..200).map(|_| writer.markup(600)).collect())
    };
    vec![
        Input::new("prose", vec![writer.prose(500_000)]),
        Input::new("records", vec![records(40_000)]),
        Input::new("image", vec![image(768)]),
        markup.cut(1),
        markup.cut(16),
        markup,
        with_dictionary,
    ]
}

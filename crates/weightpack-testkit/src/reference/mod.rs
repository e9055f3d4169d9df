//! A slow decoder that follows `docs/format.md` line by line, and shares no code with the product.
//! Wherever the document calls a file invalid, it returns `None`.

mod filters;
mod sparse;
pub mod tiles;

use std::collections::BTreeMap;

pub use filters::{digest, filtered};
pub use sparse::sparse;
use twox_hash::{XxHash3_64, XxHash3_128};

struct Bytes<'a> {
    data: &'a [u8],
    at: usize,
}

impl<'a> Bytes<'a> {
    fn new(data: &'a [u8]) -> Self {
        Self { data, at: 0 }
    }

    fn take(&mut self, len: usize) -> Option<&'a [u8]> {
        let bytes = self.data.get(self.at..)?.get(..len)?;
        self.at += len;
        Some(bytes)
    }

    fn int(&mut self, len: usize) -> Option<usize> {
        Some(self.take(len)?.iter().rev().fold(0, |value, &byte| value << 8 | usize::from(byte)))
    }

    fn align(&mut self, unit: usize) -> Option<&'a [u8]> {
        self.take(self.at.next_multiple_of(unit) - self.at)
    }

    fn is_done(&self) -> bool {
        self.at == self.data.len()
    }
}

fn require(holds: bool) -> Option<()> {
    holds.then_some(())
}

fn checksum(bytes: &[u8]) -> usize {
    XxHash3_64::oneshot(bytes) as usize
}

/// Decodes a whole archive. `standard` decodes a Zstandard (codec 2) or LZ4 (3) payload to at most a given length.
pub fn archive(file: &[u8], standard: impl Fn(usize, &[u8], usize) -> Option<Vec<u8>>) -> Option<Vec<u8>> {
    archive_over(file, standard, |_| None)
}

/// The same, where `base` gives the bytes of the base's tensor of a name.
pub fn archive_over<'b>(
    file: &[u8],
    standard: impl Fn(usize, &[u8], usize) -> Option<Vec<u8>>,
    base: impl Fn(&str) -> Option<&'b Vec<u8>>,
) -> Option<Vec<u8>> {
    let mut header = Bytes::new(file.get(..64)?);
    require(header.take(4)? == b"\x89WPK" && header.int(4)? == 1 && header.int(8)? == file.len())?;
    let (index_offset, source_len, source_hash) = (header.int(8)?, header.int(8)?, header.take(16)?);
    let mut index = Bytes::new(file.get(index_offset..)?);
    require(header.int(8)? == checksum(index.data) && header.int(8)? == checksum(&file[..56]))?;

    let unpacked;
    if index.data.starts_with(b"PACK") {
        index.take(4)?;
        let len = index.int(8)?;
        unpacked = standard(2, index.take(len)?, (64 * len).min(1 << 30))?;
        require(index.is_done())?;
        index = Bytes::new(&unpacked);
    }

    let (mut entries, mut links, mut loss, mut paths) = (None, None, None, None);
    while !index.is_done() {
        let (tag, len) = (index.take(4)?, index.int(8)?);
        let body = index.take(len)?;
        match tag {
            b"CHNK" => require(entries.replace(Bytes::new(body)).is_none())?,
            b"BASE" => require(links.replace(read_links(Bytes::new(body))?).is_none())?,
            b"LOSS" => require(len == 40 && loss.replace(body).is_none())?,
            b"path" => require(paths.replace(Bytes::new(body)).is_none())?,
            _ => require(tag[0].is_ascii_lowercase())?,
        }
    }

    if let (Some(mut paths), Some(_)) = (paths, &links) {
        while !paths.is_done() {
            let len = paths.int(4)?;
            require(len > 0 && !str::from_utf8(paths.take(len)?).ok()?.starts_with('/'))?;
        }
    }
    let (mut entries, mut links) = (entries?, links.unwrap_or_default());
    let mut codings: Vec<(usize, &[u8])> = Vec::new();
    let mut payloads = Bytes { data: &file[..index_offset], at: 64 };
    let mut chunks: Vec<Vec<u8>> = Vec::new();
    while !entries.is_done() {
        let (codec, len, payload_len, check) =
            (entries.int(1)?, entries.int(4)?, entries.int(4)?, entries.int(8)?);
        require((1..=1 << 20).contains(&len) && payload_len <= len)?;
        let padded = payloads.take(payload_len.next_multiple_of(32))?;
        let payload = &padded[..payload_len];
        require(if codec == 4 { payload_len == 0 } else { checksum(padded) == check })?;
        require(codec != 4 || chunks.get(check)?.len() == len)?;
        let (codec, payload) = if codec == 4 { *codings.get(check)? } else { (codec, payload) };
        codings.push((codec, payload));
        let linked = match links.remove(&chunks.len()) {
            None => None,
            Some((name, offset, stated)) => {
                let bytes = base(name)?.get(offset..)?.get(..len)?;
                require((codec == 5 || codec == 6) && digest(bytes) == stated).map(|()| Some(bytes))?
            }
        };
        let chunk = match codec {
            0 => payload.to_vec(),
            1 => chunk(payload, len)?,
            2 | 3 => standard(codec, payload, len)?,
            5 => filtered(payload, len, linked)?,
            6 => sparse(payload, linked?)?,
            _ => return None,
        };
        require(chunk.len() == len)?;
        chunks.push(chunk);
    }
    let hashes: Vec<u8> = chunks.iter().flat_map(|chunk| XxHash3_64::oneshot(chunk).to_le_bytes()).collect();
    let source = chunks.concat();
    require(payloads.is_done() && links.is_empty() && source.len() == source_len)?;
    (XxHash3_128::oneshot(&hashes).to_le_bytes() == source_hash).then_some(source)
}

/// Mends the length and every checksum of an edited archive, as far as its list of chunks can be followed.
pub fn reseal(mut file: Vec<u8>) -> Vec<u8> {
    fn put(file: &mut [u8], at: usize, value: usize) -> Option<()> {
        file.get_mut(at..at + 8).map(|field| field.copy_from_slice(&value.to_le_bytes()))
    }
    fn int(data: &[u8], at: usize, len: usize) -> Option<usize> {
        Bytes { data, at }.int(len)
    }
    fn mend_chunks(file: &mut [u8], index: usize) -> Option<()> {
        require(file.get(index..)?.starts_with(b"CHNK"))?;
        let mut offset = 64;
        for entry in (index + 12..(index + 12).saturating_add(int(file, index + 4, 8)?)).step_by(17) {
            let end = offset + int(file, entry + 5, 4)?.next_multiple_of(32);
            if file[entry] != 4 && end <= index {
                put(file, entry + 9, checksum(&file[offset..end]))?;
                offset = end;
            }
        }
        Some(())
    }
    let len = file.len();
    if let Some(index) = int(&file, 16, 8).filter(|&index| index <= len && len >= 64) {
        mend_chunks(&mut file, index);
        put(&mut file, 8, len);
        for (at, covered) in [(48, index..len), (56, 0..56)] {
            let sum = checksum(&file[covered]);
            put(&mut file, at, sum);
        }
    }
    file
}

/// For each linked chunk, the name of a tensor, an offset in it and a digest.
fn read_links(mut bytes: Bytes<'_>) -> Option<BTreeMap<usize, (&str, usize, usize)>> {
    let (mut names, mut links) = (Vec::new(), BTreeMap::new());
    for _ in 0..=bytes.int(4)? {
        let len = bytes.int(4)?;
        names.push(str::from_utf8(bytes.take(len)?).ok()?);
    }
    while !bytes.is_done() {
        let chunk = bytes.int(4)?;
        require(links.range(chunk..).next().is_none())?;
        links.insert(chunk, (*names.get(1 + bytes.int(4)?)?, bytes.int(8)?, bytes.int(8)?));
    }
    Some(links)
}

/// Decodes a payload of the tensor codec to `len` bytes.
pub fn chunk(payload: &[u8], len: usize) -> Option<Vec<u8>> {
    let mut bytes = Bytes::new(payload);
    let count = bytes.int(1)?;
    require([1, 2, 4, 8].contains(&count) && len.is_multiple_of(count))?;
    let parts: Vec<_> = (0..count).map(|_| part(&mut bytes, len / count, count)).collect::<Option<_>>()?;
    bytes.is_done().then(|| (0..len).map(|i| parts[i % count][i / count]).collect())
}

fn part(bytes: &mut Bytes<'_>, len: usize, parts: usize) -> Option<Vec<u8>> {
    let kind = bytes.int(1)?;
    if kind == 0 {
        return bytes.take(len).map(<[u8]>::to_vec);
    }
    let width = bytes.int(1)?;
    require([1, 2, 4, 8].contains(&width) && len.is_multiple_of(width) && (parts == 1 || width == 1))?;
    match kind {
        1 => Some(bytes.take(width)?.repeat(len / width)),
        2 if width <= 4 => coded(bytes, len, width),
        _ => None,
    }
}

struct Model {
    width: usize,
    shift: usize,
    low: usize,
    sign: usize,
    base: usize,
    flip: usize,
    frequencies: Vec<usize>,
    /// The symbol and rank of each slot.
    slots: Vec<(usize, usize)>,
}

fn coded(bytes: &mut Bytes<'_>, len: usize, width: usize) -> Option<Vec<u8>> {
    let (symbols, shift, low, sign) = (bytes.int(1)? + 1, bytes.int(1)?, bytes.int(1)?, bytes.int(1)?);
    let (block_groups, base, flip) = (bytes.int(1)?, bytes.int(2)?, bytes.int(4)?);
    let bits = 8 * width;
    require([32, 256].contains(&symbols) && sign <= 1 && low <= shift && shift < bits && flip >> bits == 0)?;
    require((base + symbols) << shift <= 1 << (bits - sign) && (1..=64).contains(&block_groups))?;
    let mut frequencies = Vec::new();
    for _ in 0..symbols {
        let first = bytes.int(1)?;
        frequencies.push(if first < 128 { first } else { first - 128 + 128 * bytes.int(1)? });
    }
    require(frequencies.iter().sum::<usize>() == 4096 && !frequencies.contains(&4096))?;
    let model = Model { width, shift, low, sign, base, flip, slots: slots(&frequencies), frequencies };

    let groups = len / width / 1024;
    let mut directory = Bytes::new(bytes.take(4 * groups.div_ceil(block_groups))?);
    let mut streams = Vec::new();
    while !directory.is_done() {
        bytes.align(2)?;
        streams.push((bytes.take(2 * directory.int(2)?)?, bytes.take((2 + width) * directory.int(2)?)?));
    }
    bytes.align(32)?;
    let mut out = Vec::new();
    for (number, (words, patches)) in streams.into_iter().enumerate() {
        let groups = block_groups.min(groups - number * block_groups);
        let values = block(&model, groups, bytes, Bytes::new(words), Bytes::new(patches))?;
        out.extend(values.iter().flat_map(|value| value.to_le_bytes().into_iter().take(width)));
    }
    out.extend(bytes.take(len - out.len())?);
    Some(out)
}

fn slots(frequencies: &[usize]) -> Vec<(usize, usize)> {
    let (symbols, size) = (frequencies.len(), 4096 / frequencies.len());
    let mut left = frequencies.to_vec();
    let (mut short, mut ample): (Vec<_>, Vec<_>) = (0..symbols).partition(|&symbol| left[symbol] < size);
    let (mut own, mut alias): (Vec<_>, Vec<_>) = (0..symbols).map(|bucket| (0, bucket)).unzip();
    while let Some(bucket) = short.pop() {
        let donor = ample.pop().unwrap();
        (own[bucket], alias[bucket]) = (left[bucket], donor);
        left[donor] -= size - own[bucket];
        if left[donor] < size { &mut short } else { &mut ample }.push(donor);
    }
    let (mut slots, mut next_rank) = (vec![(0, 0); 4096], own.clone());
    for bucket in 0..symbols {
        for offset in 0..size {
            slots[offset * symbols + bucket] = if offset < own[bucket] {
                (bucket, offset)
            } else {
                next_rank[alias[bucket]] += 1;
                (alias[bucket], next_rank[alias[bucket]] - 1)
            };
        }
    }
    slots
}

fn block(
    model: &Model,
    groups: usize,
    fixed: &mut Bytes<'_>,
    mut words: Bytes<'_>,
    mut patches: Bytes<'_>,
) -> Option<Vec<usize>> {
    let mut states: Vec<_> = (0..32).map(|_| fixed.int(4)).collect::<Option<_>>()?;
    let mut symbols = Vec::new();
    for _step in 0..32 * groups {
        for state in &mut states {
            let (symbol, rank) = model.slots[*state % 4096];
            symbols.push(symbol);
            *state = model.frequencies[symbol] * (*state / 4096) + rank;
            if *state < 65536 {
                *state = *state * 65536 + words.int(2)?;
            }
        }
    }
    let (bits, field) = (8 * model.width, model.shift - model.low);
    let rows = field + model.sign;
    require(
        words.is_done()
            && states.iter().all(|&state| if rows > 0 { state / 65536 == 1 } else { state == 65536 }),
    )?;
    let mut raw = Vec::new();
    if rows > 0 {
        raw.extend(fixed.take(128 * (groups * rows - 1))?);
        for state in states {
            raw.extend(fixed.take(2)?);
            raw.extend((state as u16).to_le_bytes());
        }
    }

    let (per_word, columns) = (4 / model.width, 128 / model.width);
    let mut values = Vec::new();
    for index in 0..groups * 1024 {
        let (group, row, column) = (index / 1024, index % 1024 / columns, index % columns);
        let (step, lane) = (32 * group + row * per_word + column % per_word, column / per_word);
        // Bit `n` of the column's string of raw bits.
        let raw_bit = |n: usize| {
            let byte = 128 * (group * rows + n / bits) + column * model.width + n % bits / 8;
            usize::from(raw[byte] >> (n % 8) & 1)
        };
        let mut value = (model.base + symbols[32 * step + lane]) << model.shift;
        for n in 0..field {
            value |= raw_bit(row * field + n) << (model.low + n);
        }
        if model.sign == 1 {
            value |= raw_bit(bits * field + row) << (bits - 1);
        }
        values.push(value ^ model.flip);
    }
    let mut least = 0;
    while !patches.is_done() {
        let position = patches.int(2)?;
        require(position >= least)?;
        *values.get_mut(position)? = patches.int(model.width)?;
        least = position + 1;
    }
    Some(values)
}

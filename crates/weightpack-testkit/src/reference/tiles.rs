//! A slow decoder of tiles that follows `docs/tiles.md`, and shares no code with the product.

use half::bf16;

fn word(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(bytes[at..at + 4].try_into().unwrap())
}

/// The bits of each weight of a stack of matrices, row by row.
pub fn decode(bytes: &[u8], matrices: usize, rows: usize, columns: usize) -> Vec<u16> {
    let strips = 4 * rows.div_ceil(64);
    let width = columns.div_ceil(64);
    let segments = matrices * strips * width.div_ceil(8);

    let starts_at = matrices * strips * width * 1536;
    let bases_at = starts_at + 4 * (segments + 1);
    let outliers_at = (bases_at + 16 * matrices * strips).next_multiple_of(8);

    let mut weights = Vec::new();
    for matrix in 0..matrices {
        for row in 0..rows {
            let strip = matrix * strips + row / 16;
            let base = bytes[bases_at + 16 * strip + row % 16];
            for column in 0..columns {
                let tile = column / 64;
                let lane = row % 16 / 2 * 4 + column % 8 / 2;
                let pair = column % 64 / 8 * 2 + row % 2;
                let half = column % 2;

                let tile_at = ((strip / 4 * width + tile) * 4 + strip % 4) * 1536;
                let [a, b, c] =
                    [0, 1, 2].map(|plane| word(bytes, tile_at + 512 * plane + 16 * lane + pair / 4 * 4));
                let spare = |word: u32, by| (word & 0x7800_7800).rotate_right(by);
                let codes = [a, b, c, spare(a, 4) | spare(b, 8) | spare(c, 12)][pair % 4] & 0x87ff_87ff;
                let code = bf16::from_bits((codes >> (16 * half)) as u16);
                let mut weight = bf16::from_f64(code.to_f64() * 2f64.powi(base.into())).to_bits();

                let segment = strip * width.div_ceil(8) + tile / 8;
                for entry in word(bytes, starts_at + 4 * segment)..word(bytes, starts_at + 4 * segment + 4) {
                    let [number, detail] =
                        [0, 4].map(|at| word(bytes, outliers_at + 8 * entry as usize + at) as usize);
                    if number == strip * width + tile && detail >> 16 == lane | half << 5 | pair << 6 {
                        weight = detail as u16;
                    }
                }
                weights.push(weight);
            }
        }
    }
    weights
}

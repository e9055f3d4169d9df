//! Paired measurements beside libzstd.

use std::time::Duration;

use crate::codecs::{Codec, LIBZSTD};
use crate::inputs::Input;
use crate::system::thread_time;

pub type Frames = Vec<Vec<u8>>;

pub struct Speeds {
    /// libzstd's best, in MB of content a second.
    pub reference: f64,
    /// The other's speed over libzstd's: the median over rounds that each run both.
    pub ratio: f64,
}

/// Runs the two in turn for about `budget`, and for three rounds at least.
pub fn race(bytes: usize, budget: Duration, contenders: [&mut dyn FnMut(); 2]) -> Speeds {
    let (mut ratios, mut best, start) = (Vec::new(), f64::MAX, thread_time());
    while ratios.len() < 3 || thread_time() - start < budget {
        let mut seconds = [0.0; 2];
        for i in [ratios.len() % 2, 1 - ratios.len() % 2] {
            let before = thread_time();
            contenders[i]();
            seconds[i] = (thread_time() - before).as_secs_f64();
        }
        best = best.min(seconds[0]);
        ratios.push(seconds[0] / seconds[1]);
    }
    ratios.sort_by(f64::total_cmp);
    Speeds { reference: bytes as f64 / best / 1e6, ratio: ratios[ratios.len() / 2] }
}

/// Times `codec` at `levels[1]` beside libzstd at `levels[0]`, and returns their frames, libzstd's first.
pub fn encode(codec: &Codec, input: &Input, levels: [i32; 2], budget: Duration) -> (Speeds, [Frames; 2]) {
    let room = || input.messages.iter().map(|message| Vec::with_capacity(2 * message.len() + 1024)).collect();
    let mut frames: [Frames; 2] = [room(), room()];
    let speeds = {
        let [theirs, ours] = &mut frames;
        let [mut a, mut b] =
            [(&LIBZSTD, levels[0], theirs), (codec, levels[1], ours)].map(|(codec, level, frames)| {
                let mut encode = (codec.encoder)(level, &input.dictionary);
                move || {
                    input
                        .messages
                        .iter()
                        .zip(&mut *frames)
                        .for_each(|(message, frame)| encode(message, frame))
                }
            });
        // The first run allocates and touches memory.
        a();
        b();
        race(input.len(), budget, [&mut a, &mut b])
    };
    let mut check = (LIBZSTD.decoder)(&input.dictionary);
    for (message, frame) in input.messages.iter().zip(&frames[1]) {
        let mut content = vec![0; message.len()];
        check(frame, &mut content);
        assert!(content == *message, "{} wrote a wrong frame for {}", codec.name, input.name);
    }
    (speeds, frames)
}

/// Times `codec` beside libzstd on the same frames, and checks the content.
pub fn decode(codec: &Codec, input: &Input, frames: &[Vec<u8>], budget: Duration) -> Speeds {
    let mut outputs =
        [(); 2].map(|()| input.messages.iter().map(|message| vec![1; message.len()]).collect::<Vec<_>>());
    let speeds = {
        let [theirs, ours] = &mut outputs;
        let [mut a, mut b] = [(&LIBZSTD, theirs), (codec, ours)].map(|(codec, outputs)| {
            let mut decode = (codec.decoder)(&input.dictionary);
            move || frames.iter().zip(&mut *outputs).for_each(|(frame, output)| decode(frame, output))
        });
        race(input.len(), budget, [&mut a, &mut b])
    };
    assert!(outputs.iter().all(|output| *output == input.messages), "{} decoded wrongly", input.name);
    speeds
}

pub fn size(frames: &[Vec<u8>]) -> usize {
    frames.iter().map(Vec::len).sum()
}

pub fn geometric_mean(values: &[f64]) -> f64 {
    (values.iter().map(|value| value.ln()).sum::<f64>() / values.len() as f64).exp()
}

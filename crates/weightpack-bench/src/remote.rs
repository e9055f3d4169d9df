//! Loading to the host over a link that a local server throttles, beside the raw file over the same link.

use std::io::Cursor;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use weightpack::{Checkpoint, Contents, Dtype, Options, TensorData};
use weightpack_testkit::web::Server;

use crate::{Result, gb_per_s, median, tile};

const TOTAL: usize = 512 << 20;
/// A gigabit link, and the time to its first byte.
const BYTES_PER_SECOND: f64 = 125e6;
const LATENCY: Duration = Duration::from_millis(20);

pub fn run(sample: &[u8]) -> Result<()> {
    let (data, options) = (tile(sample, TOTAL)?, Options::new());
    let contents =
        Contents::new("model", [TensorData::on_host("w", Dtype::Bf16, &[TOTAL as u64 / 2], &data)], None)?;
    let (mut plain, mut packed) = (Vec::new(), Cursor::new(Vec::new()));
    contents.write_plain(&mut plain, &options)?;
    contents.write_packed(&mut packed, &options)?;
    let link_free_at = Mutex::new(Instant::now());
    let server = Server::start(move |request| {
        let reply = request.serve(if request.path == "/plain" { &plain } else { packed.get_ref() });
        let mut free_at = link_free_at.lock().expect("nothing here panics");
        let arrival = (*free_at).max(Instant::now() + LATENCY)
            + Duration::from_secs_f64(reply.size() as f64 / BYTES_PER_SECOND);
        *free_at = arrival;
        drop(free_at);
        std::thread::sleep(arrival.saturating_duration_since(Instant::now()));
        reply
    });
    let rate = |path: &str| {
        let load = || {
            let started = Instant::now();
            let (tensors, _) = weightpack::load(Checkpoint::open(server.address(path))?.tensors(), &options)?;
            let time = started.elapsed();
            if *tensors[0] == *data { Ok(time) } else { Err("the loaded bytes differ".into()) }
        };
        median(load, 3).map(|time| 1e3 * gb_per_s(TOTAL, time))
    };
    let (plain, packed) = (rate("/plain")?, rate("/packed")?);
    println!(
        "512 MiB over 125 MB/s: plain {plain:.0} MB/s, packed {packed:.0} MB/s ({:.2}x)",
        packed / plain
    );
    Ok(())
}

//! Benchmarks weightpack-zstd beside libzstd in one process. `docs/benchmarks-codecs.md` gives the method.

mod codecs;
mod generated;
mod guard;
mod inputs;
mod matrix;
mod measure;
mod streams;
mod system;

use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use inputs::Input;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const USAGE: &str = "usage: zstd-bench matrix|peers|streams|guard [--corpus=FOLDER] [--levels=A,B] [--only=NAME,NAME] [--ms=N] [--no-decode] [--long] [FILE...]";

fn run() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let command = arguments.next().ok_or(USAGE)?;
    let (mut levels, mut budget, mut long) = (vec![-1, 1, 3, 4, 5, 9, 19], Duration::from_millis(150), false);
    let (mut only, mut decoding) = (None, true);
    let (mut corpus, mut files) = (None, Vec::new());
    for argument in arguments {
        match argument.split_once('=') {
            Some(("--levels", list)) => {
                levels = list.split(',').map(|level| Ok(level.parse()?)).collect::<Result<_>>()?
            }
            Some(("--corpus", folder)) => corpus = Some(inputs::corpus(Path::new(folder))?),
            Some(("--only", list)) => only = Some(list.to_owned()),
            Some(("--ms", ms)) => budget = Duration::from_millis(ms.parse()?),
            _ if argument == "--no-decode" => decoding = false,
            _ if argument == "--long" => long = true,
            _ if argument.starts_with('-') => return Err(USAGE.into()),
            _ => files.push(Input::of_file(Path::new(&argument))?),
        }
    }
    let bands = if corpus.is_some() { &guard::CORPUS_BANDS } else { &guard::GENERATED_BANDS };
    let mut inputs = corpus.unwrap_or_else(generated::inputs);
    inputs.append(&mut files);
    inputs.retain(|input| only.as_ref().is_none_or(|only| only.split(',').any(|name| name == input.name)));
    if inputs.is_empty() {
        return Err("no input has such a name".into());
    }
    match &command[..] {
        "matrix" => matrix::run(&codecs::OURS, &inputs, &levels, budget, decoding),
        "peers" if codecs::PEERS.is_empty() => return Err("build with --features peers".into()),
        "peers" => {
            inputs.retain(|input| input.dictionary.is_empty());
            codecs::PEERS.iter().for_each(|peer| matrix::run(peer, &inputs, &levels, budget, decoding));
        }
        "guard" => guard::run(inputs, bands)?,
        "streams" => {
            let content: Vec<u8> = inputs.iter().flat_map(|input| input.messages.concat()).collect();
            streams::run(&content, &levels, long, budget);
        }
        _ => return Err(USAGE.into()),
    }
    Ok(())
}

fn main() -> ExitCode {
    let Err(error) = run() else { return ExitCode::SUCCESS };
    eprintln!("{error}");
    ExitCode::FAILURE
}

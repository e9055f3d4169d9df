//! A web server on a local port, which can break its own replies as no real one's library allows.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

/// What a client asked for.
#[derive(Clone, Debug)]
pub struct Request {
    /// The path, as it was sent.
    pub path: String,
    /// What followed the question mark.
    pub query: String,
    /// The headers, by their names in lower case.
    pub headers: HashMap<String, String>,
    /// What followed the headers.
    pub body: Vec<u8>,
}

/// An answer.
pub struct Reply {
    head: String,
    body: Vec<u8>,
    is_cut: bool,
}

impl Request {
    /// Answers with a file, or with the range of it that was asked for.
    pub fn serve(&self, file: &[u8]) -> Reply {
        let Some((first, last)) =
            self.headers.get("range").and_then(|range| range["bytes=".len()..].split_once('-'))
        else {
            return Reply::status(200).body(file);
        };
        let (first, end) = (first.parse().unwrap(), file.len().min(last.parse::<usize>().unwrap() + 1));
        if first >= end {
            return Reply::status(416);
        }
        Reply::status(206)
            .header("Content-Range", &format!("bytes {first}-{}/{}", end - 1, file.len()))
            .body(&file[first..end])
    }
}

impl Reply {
    /// An answer with no body yet.
    pub fn status(code: u16) -> Self {
        Self { head: format!("HTTP/1.1 {code} \r\nConnection: close\r\n"), body: Vec::new(), is_cut: false }
    }

    /// Adds a header.
    pub fn header(self, name: &str, value: &str) -> Self {
        Self { head: format!("{}{name}: {value}\r\n", self.head), ..self }
    }

    /// Sets the body.
    pub fn body(self, body: &[u8]) -> Self {
        Self { body: body.to_vec(), ..self }
    }

    /// The length of the body.
    pub fn size(&self) -> usize {
        self.body.len()
    }

    /// Drops the connection halfway through the body.
    pub fn cut_short(self) -> Self {
        Self { is_cut: true, ..self }
    }
}

/// A server that runs until the process ends.
pub struct Server {
    port: u16,
    requests: Arc<Mutex<Vec<Request>>>,
}

fn converse(mut stream: &TcpStream, answer: impl Fn(Request) -> Reply) -> io::Result<()> {
    let mut reader = BufReader::new(stream);
    let lines: Vec<_> =
        (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let Some(target) = lines.first().and_then(|line| line.split(' ').nth(1)) else { return Ok(()) };
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let headers: HashMap<_, String> = lines
        .iter()
        .filter_map(|line| line.split_once(": "))
        .map(|(name, value)| (name.to_lowercase(), value.into()))
        .collect();
    let mut body = vec![0; headers.get("content-length").map_or(0, |len| len.parse().unwrap())];
    reader.read_exact(&mut body)?;
    let Reply { head, body, is_cut } =
        answer(Request { path: path.into(), query: query.into(), headers, body });
    stream.write_all(format!("{head}Content-Length: {}\r\n\r\n", body.len()).as_bytes())?;
    stream.write_all(&body[..if lines[0].starts_with("HEAD") { 0 } else { body.len() >> u8::from(is_cut) }])
}

impl Server {
    /// Starts answering.
    pub fn start(answer: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Self { port: listener.local_addr().unwrap().port(), requests: Arc::default() };
        let requests = server.requests.clone();
        let note_and_answer = Arc::new(move |request: Request| {
            requests.lock().unwrap().push(request.clone());
            answer(&request)
        });
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let answer = note_and_answer.clone();
                thread::spawn(move || converse(&stream, &*answer));
            }
        });
        server
    }

    /// The address of a path on it.
    pub fn address(&self, path: &str) -> String {
        format!("http://127.0.0.1:{}{path}", self.port)
    }

    /// The requests since this was last called.
    pub fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }
}

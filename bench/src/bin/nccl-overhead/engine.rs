//! The engine's own ways.

use std::sync::Arc;

use ferrywire::{Access, Block, Engine, Peer, RawMemory, Region, RemoteRegion, Settings, Transfer};

use crate::{DEPTH, End, LARGE, Path};

fn spin(transfer: &Transfer) {
    while transfer.try_wait().transpose().unwrap().is_none() {}
}

/// A connection that one process dials and the other accepts.
fn connect(engine: &Engine, end: &End, dials: bool) -> Peer {
    let port: u16 = engine.address().rsplit(':').next().unwrap().parse().unwrap();
    let port = u16::from_le_bytes(end.swap(port.to_le_bytes()));
    if !dials {
        return engine.notification(None).unwrap().peer().clone();
    }
    let peer = engine.connect(&format!("127.0.0.1:{port}")).unwrap();
    peer.notify(b"").unwrap().wait().unwrap();
    peer
}

#[derive(Clone)]
pub struct Messages {
    outgoing: Peer,
    incoming: Peer,
    region: Region,
    engine: Arc<Engine>,
}

impl Messages {
    /// Over one connection, where an acknowledgement rides on the reply.
    pub fn new(end: &End) -> Self {
        let engine = Arc::new(Engine::new(Settings::new()).unwrap());
        let memory = RawMemory::new(end.buffer, (DEPTH * LARGE) as u64);
        // SAFETY: the buffer is never freed.
        let region = unsafe { engine.register_raw("buffer", memory, Access::ReadWrite) }.unwrap();
        let peer = connect(&engine, end, end.is_first);
        Self { outgoing: peer.clone(), incoming: peer, region, engine }
    }

    /// As NCCL's interface has them.
    pub fn with_a_connection_each_way(&self, end: &End) -> Self {
        let [first, second] =
            [true, false].map(|it| connect(&self.engine, end, it == end.is_first));
        let (outgoing, incoming) = if end.is_first { (first, second) } else { (second, first) };
        Self { outgoing, incoming, ..self.clone() }
    }
}

impl Path for Messages {
    type Request = Transfer;

    fn send(&self, offset: usize, len: usize) -> Transfer {
        self.outgoing.send(0, &self.region, offset as u64, len as u64).unwrap()
    }

    fn receive(&self, offset: usize, len: usize) -> Transfer {
        self.incoming.receive(0, &self.region, offset as u64, len as u64).unwrap()
    }

    fn wait(&self, transfer: Transfer) {
        spin(&transfer);
    }
}

/// One-sided writes, which the second process's engine serves by itself.
pub struct Writes<'a> {
    connection: &'a Messages,
    remote: RemoteRegion,
}

impl<'a> Writes<'a> {
    pub fn new(connection: &'a Messages) -> Self {
        Self { connection, remote: connection.outgoing.region("buffer").unwrap() }
    }
}

impl Path for Writes<'_> {
    type Request = Option<Transfer>;

    fn send(&self, offset: usize, len: usize) -> Self::Request {
        let Messages { outgoing, region, .. } = self.connection;
        let block = Block::new(offset as u64, offset as u64, len as u64);
        Some(outgoing.write(region, &self.remote, &[block]).unwrap())
    }

    fn receive(&self, _offset: usize, _len: usize) -> Self::Request {
        None
    }

    fn wait(&self, transfer: Self::Request) {
        transfer.iter().for_each(spin);
    }
}

//! Settles where a job's engines listen, and the token that closes them to strangers.
//!
//! Most launchers carry their store across the network in clear, even for a job on one host. So a
//! token passes through a store only if that is [private](Channel::Private).

use super::secret_socket::SecretSocket;
use super::store::{Channel, Store};
use super::{Deadline, key};
use ferrywire::{Error, Result, Settings, random_token};

/// Begins a token that is sent in clear, because the user has set `insecure`.
const INSECURE: &str = "insecure-";

/// Collective. The engine's settings, and the token in them.
pub fn agree(
    store: &mut dyn Store,
    mut settings: Settings,
    host: &str,
    deadline: Deadline,
) -> Result<(Settings, String)> {
    let (rank, size) = store.place();
    let own_token = settings.value("token");
    let in_clear = settings.is_insecure()? && matches!(store.channel(), Channel::Open);
    // Rank 0's random number makes this run's token unlike any other's.
    let offer = match (rank, &own_token) {
        (0, None) if in_clear => format!("{INSECURE}{}", random_token()?),
        (0, None) => random_token()?,
        _ => String::new(),
    };
    store.publish("host", &format!("{host} {offer}"), deadline)?;
    let mut card = |rank| {
        let card = store.get(rank, "host", deadline)?;
        let (host, offer) = card.split_once(' ').unwrap_or((&card, ""));
        Ok::<_, Error>((host.to_owned(), offer.to_owned()))
    };

    let (first_host, nonce) = card(0)?;
    let differs = |name| crate::invalid(format!("only one of ranks 0 and {rank} has {name}"));
    if own_token.is_some() != nonce.is_empty() {
        return Err(differs("FERRYWIRE_TOKEN"));
    }
    if own_token.is_none() && in_clear != nonce.starts_with(INSECURE) {
        return Err(differs("FERRYWIRE_INSECURE"));
    }
    // From the last rank down: across hosts, the first look usually settles it.
    let mut one_host = first_host == host;
    for other in (1..size).rev() {
        one_host = one_host && card(other)?.0 == host;
    }
    if !one_host {
        settings = settings.fallback("listen", store.reachable_address());
    }
    if let Some(token) = own_token {
        return Ok((settings, token));
    }

    let token = match store.channel() {
        Channel::Private => nonce,
        Channel::Proved(secret) => key::derive(&secret, &nonce)?,
        Channel::Open if in_clear => nonce,
        Channel::Open if one_host => hand_over(store, deadline)?,
        Channel::Open => derive_alike(store, &nonce, deadline)?,
    };
    Ok((settings.token(&token), token))
}

/// Rank 0 makes a token, and the others fetch it from its secret socket.
fn hand_over(store: &mut dyn Store, deadline: Deadline) -> Result<String> {
    let (name, mut token) = (random_token()?, random_token()?);
    let is_first = store.place().0 == 0;
    // The socket is bound before anyone else knows its name.
    let server = is_first.then(|| SecretSocket::start(&name, token.clone())).transpose()?;
    store.publish("secret-socket", &name, deadline)?;
    if !is_first {
        let name = store.get(0, "secret-socket", deadline)?;
        token = loop {
            if let Some(token) = SecretSocket::fetch(&name, deadline) {
                break token;
            }
            deadline
                .nap(|| "rank 0, which must be the same user's or share FERRYWIRE_TOKEN".into())?;
        };
    }
    store.publish("entered", "yes", deadline)?;
    drop(server);
    Ok(token)
}

/// Each rank derives the token from its key. Fails on every rank unless all have the same.
fn derive_alike(store: &mut dyn Store, nonce: &str, deadline: Deadline) -> Result<String> {
    const NO_KEY: &str = "no key";
    const AGREED: &str = "agreed";
    let (rank, size) = store.place();
    let token = key::load().and_then(|key| key::derive(&key, nonce));
    let fingerprint = match &token {
        Ok(token) => key::derive(token, "fingerprint")?,
        Err(_) => NO_KEY.into(),
    };
    store.publish("fingerprint", &fingerprint, deadline)?;

    // Only rank 0 reads them all, which keeps the launcher's work linear.
    let mut verdict = AGREED.to_owned();
    if rank == 0 {
        for other in 0..size {
            verdict = match store.get(other, "fingerprint", deadline)? {
                theirs if theirs == NO_KEY => format!("rank {other} has no key"),
                theirs if theirs != fingerprint => {
                    format!("ranks 0 and {other} have different keys")
                }
                _ => continue,
            };
            break;
        }
    }
    store.publish("verdict", &verdict, deadline)?;
    let token = token?;
    match store.get(0, "verdict", deadline)? {
        verdict if verdict == AGREED => Ok(token),
        verdict => Err(key::refusal(verdict.escape_debug())),
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;
    use std::sync::{Arc, Barrier, Mutex};

    use super::*;

    const RANKS: usize = 3;

    /// A launcher's store, all of which a stranger may have recorded.
    #[derive(Clone)]
    struct Recorded {
        rank: usize,
        values: Arc<Mutex<HashMap<(usize, String), String>>>,
        fence: Arc<Barrier>,
    }

    impl Store for Recorded {
        fn name(&self) -> &'static str {
            "recorded"
        }

        fn place(&self) -> (usize, usize) {
            (self.rank, RANKS)
        }

        fn channel(&self) -> Channel {
            Channel::Open
        }

        fn publish(&mut self, key: &str, value: &str, _: Deadline) -> Result<()> {
            self.values.lock().unwrap().insert((self.rank, key.into()), value.into());
            self.fence.wait();
            Ok(())
        }

        fn get(&mut self, rank: usize, key: &str, _: Deadline) -> Result<String> {
            Ok(self.values.lock().unwrap()[&(rank, key.to_owned())].clone())
        }
    }

    #[test]
    fn the_token_of_a_job_on_one_host_never_passes_through_the_launcher() {
        let store = Recorded { rank: 0, values: Arc::default(), fence: Barrier::new(RANKS).into() };
        let ranks: [_; RANKS] = std::array::from_fn(|rank| {
            let mut store = Recorded { rank, ..store.clone() };
            std::thread::spawn(move || {
                agree(&mut store, Settings::new(), "host", Deadline::after(None)).unwrap().1
            })
        });
        let tokens = ranks.map(|rank| rank.join().unwrap());
        assert!(tokens.iter().all(|token| *token == tokens[0]));
        assert!(store.values.lock().unwrap().values().all(|value| !value.contains(&tokens[0])));
    }
}

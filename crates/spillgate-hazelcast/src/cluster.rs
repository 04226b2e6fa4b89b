//! The background task that keeps a link to every member, and publishes the routes.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, watch};
use tokio::task::AbortHandle;
use tokio::time::{MissedTickBehavior, interval};

use crate::connection::Connection;
use crate::link::{self, Identity, Report};
use crate::protocol::MemberId;
use crate::protocol::reply::{Incoming, Member, Welcome};
use crate::routes::{Routes, Status};
use crate::{Error, ErrorKind};

const REDIAL_INTERVAL: Duration = Duration::from_millis(200);

/// Counts up, so a lower id is an older link.
type LinkId = u64;

/// Runs until nobody watches `status`.
pub(crate) async fn supervise(
    seeds: Vec<String>,
    identity: Identity,
    status: watch::Sender<Status>,
) {
    let (reports, mut inbox) = mpsc::unbounded_channel();
    let mut cluster = Cluster {
        seeds,
        identity: Arc::new(identity),
        reports,
        links: BTreeMap::new(),
        last_link_id: 0,
        members: Vec::new(),
        failures: BTreeMap::new(),
    };
    let mut redial = interval(REDIAL_INTERVAL);
    redial.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            () = status.closed() => return,
            _ = redial.tick() => cluster.dial_missing(),
            Some((link_id, report)) = inbox.recv() => {
                cluster.apply(link_id, report);
                cluster.follow_member_list();
                if let Some(current) = cluster.status() {
                    status.send_replace(current);
                }
            }
        }
    }
}

struct Cluster {
    seeds: Vec<String>,
    identity: Arc<Identity>,
    reports: mpsc::UnboundedSender<(LinkId, Report)>,
    links: BTreeMap<LinkId, Link>,
    last_link_id: LinkId,
    /// The latest list. It outlives the links, as more places to look for the cluster.
    members: Vec<Member>,
    /// Why each address has failed since we last had a connection.
    failures: BTreeMap<String, Error>,
}

struct Link {
    address: String,
    task: AbortHandle,
    /// Present once the member has accepted us.
    peer: Option<Peer>,
}

impl Drop for Link {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// A connected member, and its view of the cluster.
struct Peer {
    connection: Arc<Connection>,
    welcome: Welcome,
    members: Versioned<Vec<Member>>,
    owners: Versioned<Vec<(u32, MemberId)>>,
}

#[derive(Default)]
struct Versioned<T> {
    version: Option<i32>,
    value: T,
}

impl<T> Versioned<T> {
    /// Members send events from several threads, so an older one can come later.
    fn update(&mut self, version: i32, value: T) {
        if Some(version) > self.version {
            *self = Self {
                version: Some(version),
                value,
            };
        }
    }
}

impl Cluster {
    fn peers(&self) -> impl Iterator<Item = &Peer> {
        self.links.values().filter_map(|link| link.peer.as_ref())
    }

    /// The peer whose view we follow: the oldest of those with the newest member list. A member
    /// that hangs thus stops misleading us as soon as the others drop it.
    fn guide(&self) -> Option<&Peer> {
        self.peers()
            .min_by_key(|peer| Reverse(peer.members.version))
    }

    fn is_connected_to(&self, member: MemberId) -> bool {
        self.peers().any(|peer| peer.welcome.member == member)
    }

    /// Once we are in a cluster, only its members are wanted. Whatever else answers at an address
    /// could belong to another cluster of the same name.
    fn wants(&self, member: MemberId) -> bool {
        let is_listed = self.members.iter().any(|listed| listed.id == member);
        self.guide().is_none() || (is_listed && !self.is_connected_to(member))
    }

    fn dial_missing(&mut self) {
        let seeds = self.seeds.iter().filter(|_| self.guide().is_none());
        let missing = self
            .members
            .iter()
            .filter(|member| !self.is_connected_to(member.id));
        let addresses = seeds.chain(missing.map(|member| &member.address));
        for address in addresses.cloned().collect::<Vec<_>>() {
            if self.links.values().all(|link| link.address != address) {
                self.dial(address);
            }
        }
    }

    fn dial(&mut self, address: String) {
        self.last_link_id += 1;
        let (link_id, target) = (self.last_link_id, address.clone());
        let (identity, reports) = (self.identity.clone(), self.reports.clone());
        let task = tokio::spawn(async move {
            link::run(&target, &identity, |report| {
                _ = reports.send((link_id, report))
            })
            .await;
        });
        self.links.insert(
            link_id,
            Link {
                address,
                task: task.abort_handle(),
                peer: None,
            },
        );
    }

    fn apply(&mut self, link_id: LinkId, report: Report) {
        let Some(mut link) = self.links.remove(&link_id) else {
            return;
        };
        match (report, &mut link.peer) {
            (Report::Ended(cause), _) => {
                if self.guide().is_none() {
                    self.failures.insert(link.address.clone(), cause);
                }
                return;
            }
            (Report::Accepted(_, welcome), _) if !self.wants(welcome.member) => return,
            (Report::Accepted(connection, welcome), peer) => {
                let (members, owners) = Default::default();
                *peer = Some(Peer {
                    connection,
                    welcome,
                    members,
                    owners,
                });
                self.failures.clear();
            }
            (Report::Event(Incoming::Members { version, members }), Some(peer)) => {
                peer.members.update(version, members);
            }
            (Report::Event(Incoming::Partitions { version, owners }), Some(peer)) => {
                peer.owners.update(version, owners);
            }
            (Report::Event(_), _) => {}
        }
        self.links.insert(link_id, link);
    }

    fn follow_member_list(&mut self) {
        let Some(guide) = self.guide() else { return };
        let members = &guide.members.value;
        if members.is_empty() || *members == self.members {
            return;
        }
        let guide_id = guide.welcome.member;
        self.members = members.clone();
        let stays = |id| id == guide_id || self.members.iter().any(|member| member.id == id);
        self.links
            .retain(|_, link| link.peer.as_ref().is_none_or(|p| stays(p.welcome.member)));
        self.dial_missing();
    }

    /// `None` while it is too soon to say, as a first seed has failed but another may yet answer.
    fn status(&self) -> Option<Status> {
        if let Some(guide) = self.guide() {
            return Some(Status::Up(self.routes(guide)));
        }
        let was_connected = !self.members.is_empty();
        if !was_connected
            && !self
                .seeds
                .iter()
                .all(|seed| self.failures.contains_key(seed))
        {
            return None;
        }
        // A refusal says what to mend, so it goes before "connection refused" from another seed.
        let cause = self
            .failures
            .values()
            .min_by_key(|cause| cause.kind() == ErrorKind::NotRun);
        cause.cloned().map(Status::Down)
    }

    fn routes(&self, guide: &Peer) -> Routes {
        let by_member: HashMap<_, _> = self
            .peers()
            .map(|peer| (peer.welcome.member, peer.connection.clone()))
            .collect();
        let mut owners = vec![None; guide.welcome.partition_count as usize];
        for (partition, owner) in &guide.owners.value {
            if let Some(route) = owners.get_mut(*partition as usize) {
                *route = by_member.get(owner).cloned();
            }
        }
        Routes {
            connections: by_member.into_values().collect(),
            owners,
        }
    }
}

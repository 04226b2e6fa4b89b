//! Which server holds each lane: the one in the URL, the master that Sentinel names, or a shard.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures_util::future::select_ok;
use redis::{Value, cmd, from_redis_value_ref};
use tokio::sync::{Notify, watch};
use tokio::time::{self, Instant};

use super::link::{Dialler, Link, failure, refused, unavailable};
use super::names::{Names, slot_of};
use super::node::Node;
use super::tls::Tls;
use super::url::{Address, Url};
use crate::Error;
use crate::store::shared::{Failure, LANES, within};

/// How often to ask Sentinel, whose old master goes on taking writes that will be lost, and a
/// cluster while one of its nodes is failing.
const SURVEY_OFTEN: Duration = Duration::from_millis(100);
/// Otherwise a cluster's redirections keep us right.
const SURVEY_SELDOM: Duration = Duration::from_secs(5);
const SURVEY_PAUSE: Duration = Duration::from_millis(10);
/// A survey asks this many sources, each a little after the last, and takes the first answer.
const SOURCES_ASKED: usize = 5;
const NEXT_SOURCE_AFTER: Duration = Duration::from_millis(100);
const LEAST_PATIENCE: Duration = Duration::from_secs(1);

pub(super) struct Topology {
    seeds: Vec<Address>,
    dialler: Dialler,
    /// The master's name, and the Sentinels.
    sentinels: Option<(String, HashMap<Address, Arc<Node>>)>,
    routes: Mutex<Routes>,
    is_one_server: AtomicBool,
    /// Set if what looked like one server turns out to be a proxy for several.
    is_sharded_proxy: AtomicBool,
    /// Asks for a survey now, of another source.
    in_doubt: Notify,
    surveyed: watch::Sender<Result<(), Failure>>,
}

#[derive(Default)]
struct Routes {
    /// Empty until a survey succeeds.
    lanes: Vec<Arc<Node>>,
    nodes: HashMap<Address, Arc<Node>>,
}

/// What one source says.
struct Layout {
    /// `None` where it knows of no server.
    lanes: Vec<Option<Address>>,
    /// Every node of a cluster; otherwise empty.
    members: Vec<Address>,
}

impl Layout {
    fn one_server(address: Address) -> Self {
        Self {
            lanes: vec![Some(address); LANES],
            members: Vec::new(),
        }
    }
}

impl Topology {
    pub fn new(url: Url, names: Arc<Names>, timeout: Duration) -> Result<Self, Error> {
        let dialler = Dialler {
            login: url.login,
            tls: url.tls.as_ref().map(Tls::new).transpose()?,
            url_host: url.seeds[0].host.clone(),
            login_hint: " (in the URL: USER:PASSWORD@HOST, or :PASSWORD@HOST)",
            patience: timeout.max(LEAST_PATIENCE),
            names,
        };
        let sentinels = url.sentinels.map(|sentinels| {
            let dialler = Dialler {
                login: sentinels.login,
                login_hint: " (for a Sentinel: the URL's options sentinel_user and sentinel_password)",
                ..dialler.clone()
            };
            let node = |address: &Address| (address.clone(), Arc::new(Node::new(address.clone(), dialler.clone())));
            (sentinels.master, url.seeds.iter().map(node).collect())
        });
        Ok(Self {
            seeds: url.seeds,
            dialler,
            sentinels,
            routes: Mutex::default(),
            is_one_server: AtomicBool::new(false),
            is_sharded_proxy: AtomicBool::new(false),
            in_doubt: Notify::new(),
            surveyed: watch::Sender::new(Ok(())),
        })
    }

    pub fn is_one_server(&self) -> bool {
        self.is_one_server.load(Relaxed) && !self.is_sharded_proxy.load(Relaxed)
    }

    /// The server cannot take keys of several lanes in one call.
    pub fn keep_lanes_apart(&self) {
        self.is_sharded_proxy.store(true, Relaxed);
    }

    fn routes(&self) -> MutexGuard<'_, Routes> {
        self.routes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub async fn node_of(&self, lane: usize) -> Result<Arc<Node>, Failure> {
        loop {
            if let Some(node) = self.routes().lanes.get(lane) {
                return Ok(node.clone());
            }
            self.next_survey().await?;
        }
    }

    pub fn node_at(&self, address: &Address) -> Arc<Node> {
        let new = || Arc::new(Node::new(address.clone(), self.dialler.clone()));
        self.routes()
            .nodes
            .entry(address.clone())
            .or_insert_with(new)
            .clone()
    }

    /// A cluster has said that the lane is now on this node.
    pub fn move_lane(&self, lane: usize, node: &Arc<Node>) {
        self.routes().lanes[lane] = node.clone();
    }

    /// A node has failed a call, and may have been replaced.
    pub fn doubt(&self) {
        self.in_doubt.notify_one();
    }

    pub async fn next_survey(&self) -> Result<(), Failure> {
        let mut surveyed = self.surveyed.subscribe();
        self.doubt();
        let _ = surveyed.changed().await;
        surveyed.borrow().clone()
    }

    /// Keeps the routes current, for ever.
    pub async fn follow(self: Arc<Self>) {
        let mut sources = self.seeds.clone();
        loop {
            let outcome = self.survey(&mut sources).await;
            let has_failed = outcome.is_err();
            self.surveyed.send_modify(|latest| *latest = outcome);
            time::sleep(SURVEY_PAUSE).await;
            let due = Instant::now() + SURVEY_SELDOM;
            loop {
                let doubted = time::timeout(SURVEY_OFTEN, self.in_doubt.notified())
                    .await
                    .is_ok();
                let is_down = |node: &Arc<Node>| node.live_link().is_none();
                if doubted || has_failed || self.routes().lanes.iter().any(is_down) {
                    // The source that gave these routes may be cut off, and know no better.
                    sources.rotate_left(1);
                    break;
                }
                if self.sentinels.is_some() || Instant::now() >= due {
                    break;
                }
            }
        }
    }

    /// Leaves the source that answered first in `sources`.
    async fn survey(&self, sources: &mut Vec<Address>) -> Result<(), Failure> {
        let asked = sources
            .iter()
            .take(SOURCES_ASKED)
            .zip(0..)
            .map(|(source, place)| {
                Box::pin(async move {
                    if place > 0 {
                        time::sleep(NEXT_SOURCE_AFTER * place).await;
                    }
                    let layout = within(self.dialler.patience, self.ask(source)).await;
                    let layout = layout.unwrap_or_else(|| Err(unavailable(source, "no answer")));
                    layout.map(|layout| (place as usize, layout))
                })
            });
        let (place, Layout { lanes, members }) = select_ok(asked).await?.0;
        sources.rotate_left(place);

        // A node may not have heard of a shard yet, which is no reason to stop using that. If we
        // have not either, another member may redirect us, or will say what is wrong.
        let known = self.routes().lanes.clone();
        let other = (members.iter().find(|it| **it != sources[0])).unwrap_or(&sources[0]);
        let lanes = Vec::from_iter(lanes.iter().enumerate().map(|(lane, address)| {
            let known = known.get(lane).map(|node| &node.address);
            self.node_at(address.as_ref().or(known).unwrap_or(other))
        }));
        let mut routes = self.routes();
        (routes.nodes).retain(|address, _| {
            *address == sources[0] || lanes.iter().any(|node| node.address == *address)
        });
        routes.lanes = lanes;
        self.is_one_server.store(members.is_empty(), Relaxed);

        sources.retain(|source| self.seeds.contains(source) || members.contains(source));
        for member in members {
            if !sources.contains(&member) {
                sources.push(member);
            }
        }
        Ok(())
    }

    async fn ask(&self, source: &Address) -> Result<Layout, Failure> {
        if let Some((master, sentinels)) = &self.sentinels {
            return ask_sentinel(&*sentinels[source].link().await?, source, master).await;
        }
        let link = self.node_at(source).link().await?;
        match &*link.mode {
            "cluster" => ask_cluster(&link, source).await,
            "sentinel" => Err(refused(
                source,
                "it is a Sentinel: write redis+sentinel://HOST:PORT/MASTER",
            )),
            _ if self.seeds.len() > 1 => Err(refused(
                source,
                "the URL lists several servers, but this one is in no cluster",
            )),
            _ if *source != self.seeds[0] => Err(unavailable(source, "it has left the cluster")),
            _ => Ok(Layout::one_server(source.clone())),
        }
    }
}

async fn ask_sentinel(link: &Link, source: &Address, master: &str) -> Result<Layout, Failure> {
    if link.mode != "sentinel" {
        return Err(refused(source, "it is not a Sentinel"));
    }
    let mut question = cmd("SENTINEL");
    question.arg("GET-MASTER-ADDR-BY-NAME").arg(master);
    match question
        .query_async::<Option<(String, u16)>>(&mut link.connection())
        .await
    {
        Ok(Some((host, port))) => Ok(Layout::one_server(source.sibling(&host, port))),
        Ok(None) => Err(refused(
            source,
            format_args!("the Sentinel knows no master named {master:?}"),
        )),
        Err(error) => Err(failure(source, &error)),
    }
}

async fn ask_cluster(link: &Link, source: &Address) -> Result<Layout, Failure> {
    let ranges: Vec<Vec<Value>> = (cmd("CLUSTER")
        .arg("SLOTS")
        .query_async(&mut link.connection())
        .await)
        .map_err(|error| failure(source, &error))?;
    let mut layout = Layout {
        lanes: vec![None; LANES],
        members: Vec::new(),
    };
    let address = |node: &Value| {
        let [host, port, ..] = node.as_sequence()? else {
            return None;
        };
        let host: Option<String> = from_redis_value_ref(host).ok()?;
        Some(source.sibling(&host.unwrap_or_default(), from_redis_value_ref(port).ok()?))
    };
    for range in &ranges {
        if let [Value::Int(first), Value::Int(last), master, replicas @ ..] = &range[..]
            && let Some(master) = address(master)
        {
            for lane in
                (0..LANES).filter(|lane| (*first..=*last).contains(&(slot_of(*lane) as i64)))
            {
                layout.lanes[lane] = Some(master.clone());
            }
            layout.members.push(master);
            layout.members.extend(replicas.iter().filter_map(address));
        }
    }
    if layout.members.is_empty() {
        return Err(unavailable(source, "its cluster has assigned no slots"));
    }
    Ok(layout)
}

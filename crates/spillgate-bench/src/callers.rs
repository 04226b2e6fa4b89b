//! Load from within this process: tasks that each ask for one decision after another.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::Result;

pub trait Caller: Send + 'static {
    /// Asks for the next decision.
    fn admits(&mut self) -> impl Future<Output = Result<bool>> + Send;
}

/// Returns how many decisions were made, and how many of them were rejections.
pub async fn call_for(time: Duration, callers: Vec<impl Caller>) -> Result<(u64, u64)> {
    let (end, is_over) = (Instant::now() + time, Arc::new(AtomicBool::new(false)));
    let is_alone = callers.len() == 1;
    let tasks = callers.into_iter().map(|mut caller| {
        let is_over = is_over.clone();
        tokio::spawn(async move {
            let (mut decisions, mut rejections) = (0_u64, 0);
            while !is_over.load(Relaxed) {
                rejections += u64::from(!caller.admits().await?);
                decisions += 1;
                if decisions % 16 == 0 {
                    is_over.store(Instant::now() >= end, Relaxed);
                    // A remembered rejection never waits, and the others must get their turn.
                    if rejections > 0 && !is_alone {
                        tokio::task::yield_now().await;
                    }
                }
            }
            anyhow::Ok((decisions, rejections))
        })
    });
    let mut sum = (0, 0);
    for task in Vec::from_iter(tasks) {
        let (decisions, rejections) = task.await??;
        sum = (sum.0 + decisions, sum.1 + rejections);
    }
    Ok(sum)
}

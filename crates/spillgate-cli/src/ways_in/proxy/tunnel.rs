//! A WebSocket once it is open: bytes, both ways.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncWriteExt, copy_bidirectional};

use super::BoxError;
use super::patience::Patience;
use super::upstream::Stream;

/// Copies until both sides have closed, or nothing has moved for `silence`. `early` is what the
/// upstream sent along with its 101.
pub async fn run(client: OnUpgrade, mut upstream: Stream, early: Bytes, silence: Duration) {
    let mut copy = pin!(async {
        let mut client = TokioIo::new(client.await?);
        client.write_all(&early).await?;
        client.flush().await?;
        copy_bidirectional(&mut client, &mut upstream).await?;
        Ok::<_, BoxError>(())
    });
    let mut patience = Patience::default();
    poll_fn(|cx| {
        if patience.poll_lost(cx, silence).is_ready() || copy.as_mut().poll(cx).is_ready() {
            return Poll::Ready(());
        }
        // The timer did not wake this task, so one of the sockets did.
        patience.renew();
        patience.poll_lost(cx, silence)
    })
    .await;
}

use std::sync::LazyLock;

use spillgate_test_servers::redis::Server;

use crate::bed::Bed;

static SERVER: LazyLock<Server> = LazyLock::new(Server::start);

behaviour_suite!(
    #[ignore = "needs Redis: run scripts/test"]
    bed = Bed::shared(&SERVER.url()).await
);
shared_suite!(
    #[ignore = "needs Redis: run scripts/test"]
    url = &SERVER.url()
);

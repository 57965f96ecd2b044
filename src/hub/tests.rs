use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use super::error::NetworkError;
use super::mock::{EXPIRED_TOKEN, MockHub, ResponseFault};
use super::*;
use crate::util::ErrorKind;

/// An LFS file whose path needs percent-encoding.
const WEIGHTS: &str = "sub dir/model #1.gguf";
const CONFIG: &str = "config.json";
/// A fault count that is never exhausted.
const ALWAYS: usize = usize::MAX;

fn generate_content(path: &str) -> Vec<u8> {
    path.bytes().cycle().take(4000).collect()
}

fn start_mock_with_repo() -> (MockHub, Repo) {
    let (mock, repo) = (MockHub::start(), Repo::model("acme/tiny"));
    for path in [WEIGHTS, CONFIG, "a.txt", "b.txt"] {
        mock.add_file(&repo, path, generate_content(path));
    }
    (mock, repo)
}

fn fetch_bytes(hub: &Hub, repo: &Repo, path: &str) -> Vec<u8> {
    fs::read(hub.fetch_file(repo, path, &()).unwrap()).unwrap()
}

fn collect_paths(files: Vec<RemoteFile>) -> Vec<String> {
    files.into_iter().map(|file| file.path).collect()
}

fn list_blob_names(mock: &MockHub) -> Vec<String> {
    let entries = fs::read_dir(mock.cache.path().join("models--acme--tiny/blobs")).into_iter().flatten();
    entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

/// Returns the start offset of each download from the file server since the last call.
fn take_transfer_offsets(mock: &MockHub) -> Vec<usize> {
    mock.take_requests()
        .iter()
        .filter(|request| request.path.contains("signature"))
        .map(|request| request.byte_offset)
        .collect()
}

fn unwrap_network_error(error: HubError) -> NetworkError {
    match error {
        HubError::Network { cause, .. } => cause,
        error => panic!("expected a network error, got {error:?}"),
    }
}

fn assert_timeout(cause: &NetworkError) {
    assert!(matches!(cause, NetworkError::Connection(_)), "{cause}");
    assert!(cause.to_string().contains("timed out"), "{cause}");
}

#[test]
fn listing_is_sorted_and_spans_pages() {
    let (mock, repo) = start_mock_with_repo();
    let paths = collect_paths(mock.create_hub().list_files(&repo, &()).unwrap());
    assert_eq!(paths, ["a.txt", "b.txt", CONFIG, WEIGHTS]);
}

#[test]
fn download_uses_standard_cache_layout() {
    let (mock, repo) = start_mock_with_repo();
    let path = mock.create_hub().fetch_file(&repo, WEIGHTS, &()).unwrap();
    let repo_directory = mock.cache.path().join("models--acme--tiny");
    let commit = fs::read_to_string(repo_directory.join("refs/main")).unwrap();
    assert_eq!(path, repo_directory.join("snapshots").join(commit).join(WEIGHTS));
    assert_eq!(fs::read_link(&path).unwrap(), Path::new("../../../blobs").join(&list_blob_names(&mock)[0]));
}

#[test]
fn cached_file_needs_no_request() {
    let (mock, repo) = start_mock_with_repo();
    fetch_bytes(&mock.create_hub(), &repo, WEIGHTS);
    mock.take_requests();
    assert_eq!(fetch_bytes(&mock.create_hub(), &repo, WEIGHTS), generate_content(WEIGHTS));
    assert_eq!(mock.create_hub().list_cached_files(&repo), [RemoteFile { path: WEIGHTS.into(), size: 4000 }]);
    assert!(mock.take_requests().is_empty());
}

#[test]
fn download_works_inside_tokio_runtime() {
    let (mock, repo) = start_mock_with_repo();
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let bytes = runtime.block_on(async { fetch_bytes(&mock.create_hub(), &repo, WEIGHTS) });
    assert_eq!(bytes, generate_content(WEIGHTS));
}

#[test]
fn dataset_and_model_with_same_id_are_cached_separately() {
    let ((mock, model), dataset) = (start_mock_with_repo(), Repo::dataset("acme/tiny"));
    mock.add_file(&dataset, CONFIG, "rows");
    mock.add_file(&dataset, "empty", "");
    assert_eq!(fetch_bytes(&mock.create_hub(), &dataset, CONFIG), b"rows");
    assert_eq!(fetch_bytes(&mock.create_hub(), &dataset, "empty"), b"");
    assert_eq!(fetch_bytes(&mock.create_hub(), &model, CONFIG), generate_content(CONFIG));
    assert!(mock.cache.path().join("datasets--acme--tiny/refs/main").is_file());
}

#[test]
fn offline_mode_sends_no_request() {
    let (mock, repo) = start_mock_with_repo();
    let error = mock.create_offline_hub().list_files(&repo, &()).unwrap_err();
    assert!(matches!(error, HubError::Offline { .. }));
    assert!(error.kind().is_bad_input());
    assert!(mock.take_requests().is_empty());

    fetch_bytes(&mock.create_hub(), &repo, CONFIG);
    mock.take_requests();
    let hub = mock.create_offline_hub();
    assert_eq!(hub.list_files(&repo, &()).unwrap().len(), 4);
    assert_eq!(fetch_bytes(&hub, &repo, CONFIG), generate_content(CONFIG));
    assert!(matches!(hub.fetch_file(&repo, WEIGHTS, &()), Err(HubError::Offline { .. })));
    assert!(mock.take_requests().is_empty());
}

#[test]
fn offline_error_suggests_pull_only_for_models() {
    let (mock, model) = start_mock_with_repo();
    let suggests_pull = |repo| {
        mock.create_offline_hub().list_files(repo, &()).unwrap_err().to_string().contains("rrmaj pull")
    };
    assert!(suggests_pull(&model));
    assert!(!suggests_pull(&Repo::dataset("acme/tiny")));
}

#[test]
fn cache_without_listing_is_used_during_outage() {
    let (mock, repo) = start_mock_with_repo();
    let repo_directory = mock.cache.path().join("models--acme--tiny");
    fs::create_dir_all(repo_directory.join("snapshots/abc123")).unwrap();
    fs::create_dir_all(repo_directory.join("refs")).unwrap();
    fs::write(repo_directory.join("refs/main"), "abc123\n").unwrap();
    fs::write(repo_directory.join("snapshots/abc123/config.json"), "from another tool").unwrap();
    mock.inject_fault("/", ResponseFault::Status(503), ALWAYS);
    let hub = mock.create_hub();
    assert_eq!(collect_paths(hub.list_files(&repo, &()).unwrap()), [CONFIG]);
    assert_eq!(fetch_bytes(&hub, &repo, CONFIG), b"from another tool");
}

#[test]
fn new_commit_keeps_unchanged_files_cached() {
    let (mock, repo) = start_mock_with_repo();
    fetch_bytes(&mock.create_hub(), &repo, WEIGHTS);
    fetch_bytes(&mock.create_hub(), &repo, CONFIG);
    mock.add_file(&repo, CONFIG, "changed");
    assert_eq!(fetch_bytes(&mock.create_hub(), &repo, CONFIG), generate_content(CONFIG));
    let hub = mock.create_hub();
    hub.list_files(&repo, &()).unwrap();
    assert_eq!(fetch_bytes(&hub, &repo, CONFIG), b"changed");
    assert_eq!(fetch_bytes(&mock.create_offline_hub(), &repo, WEIGHTS), generate_content(WEIGHTS));
}

#[test]
fn truncated_blob_is_downloaded_again() {
    let (mock, repo) = start_mock_with_repo();
    fs::write(mock.create_hub().fetch_file(&repo, WEIGHTS, &()).unwrap(), "stub").unwrap();
    assert_eq!(fetch_bytes(&mock.create_hub(), &repo, WEIGHTS), generate_content(WEIGHTS));
}

#[test]
fn http_status_maps_to_error_variant() {
    for status in [401, 403, 404, 429, 500] {
        for path_pattern in ["/api/", "/tree/", "/resolve/"] {
            let (mock, repo) = start_mock_with_repo();
            mock.inject_fault(path_pattern, ResponseFault::Status(status), ALWAYS);
            let error = mock.create_hub().fetch_file(&repo, CONFIG, &()).unwrap_err();
            let is_expected_variant = match &error {
                HubError::AccessDenied { .. } => matches!(status, 401 | 403),
                HubError::RepoNotFound { .. } => status == 404,
                HubError::Network { cause: NetworkError::HubStatus { status: actual, .. }, .. } => {
                    *actual == status
                }
                _ => false,
            };
            assert!(is_expected_variant, "{status} at {path_pattern}: {error}");
            assert_eq!(error.kind().is_bad_input(), status < 429, "{error}");
            assert!(list_blob_names(&mock).is_empty());
        }
    }
}

#[test]
fn transient_failures_are_retried() {
    for fault in [ResponseFault::Status(429), ResponseFault::Status(500), ResponseFault::TruncatedBody] {
        let (mock, repo) = start_mock_with_repo();
        for path_pattern in ["/tree/", "/api/", "/resolve/"] {
            mock.inject_fault(path_pattern, fault, 2);
        }
        assert_eq!(fetch_bytes(&mock.create_hub(), &repo, WEIGHTS), generate_content(WEIGHTS), "{fault:?}");
    }
}

#[test]
fn failed_download_is_not_published() {
    use ResponseFault::{CorruptedBody, NoResponse, StalledBody, TruncatedBody};
    for fault in [TruncatedBody, StalledBody, NoResponse, CorruptedBody] {
        for path in [WEIGHTS, CONFIG] {
            let (mock, repo) = start_mock_with_repo();
            mock.add_file(&repo, path, "four");
            let mut hub = mock.create_hub();
            hub.list_files(&repo, &()).unwrap();
            // The next client is created with the shorter timeout.
            hub.client.take();
            if matches!(fault, StalledBody | NoResponse) {
                hub.settings.read_timeout = Duration::from_millis(200);
            }
            mock.inject_fault("/resolve/", fault, ALWAYS);

            let error = hub.fetch_file(&repo, path, &()).unwrap_err();
            assert!(!error.to_string().contains("secret"), "the signed URL leaked: {error}");
            assert_eq!(error.kind(), ErrorKind::Network);
            match (fault, unwrap_network_error(error)) {
                (TruncatedBody | StalledBody, NetworkError::IncompleteBody { .. })
                | (CorruptedBody, NetworkError::CorruptedBody { .. }) => {}
                (NoResponse, cause) => assert_timeout(&cause),
                (_, cause) => panic!("unexpected cause for {fault:?}: {cause}"),
            }
            assert_eq!(hub.list_cached_files(&repo), []);
            assert!(list_blob_names(&mock).iter().all(|name| name.ends_with(".incomplete")));
        }
    }
}

#[test]
fn unresponsive_hub_times_out() {
    let (mock, repo) = start_mock_with_repo();
    mock.inject_fault("/api/", ResponseFault::NoResponse, ALWAYS);
    let mut hub = mock.create_hub();
    hub.settings.read_timeout = Duration::from_millis(50);
    assert_timeout(&unwrap_network_error(hub.list_files(&repo, &()).unwrap_err()));
}

#[test]
fn resumed_download_reports_each_byte_once() {
    struct ByteCounter(AtomicU64);
    impl Progress for ByteCounter {
        fn advance(&self, bytes: u64) {
            self.0.fetch_add(bytes, Ordering::Relaxed);
        }
    }
    for last_fault in
        [ResponseFault::TruncatedBody, ResponseFault::RangeIgnored, ResponseFault::CorruptedBody]
    {
        let ((mock, repo), counter) = (start_mock_with_repo(), ByteCounter(0.into()));
        mock.inject_fault("/resolve/", ResponseFault::TruncatedBody, 3);
        mock.inject_fault("/resolve/", last_fault, 1);
        assert_eq!(
            fs::read(mock.create_hub().fetch_file(&repo, WEIGHTS, &counter).unwrap()).unwrap(),
            generate_content(WEIGHTS)
        );
        assert_eq!(take_transfer_offsets(&mock)[..4], [0, 2000, 3000, 3500]);
        assert_eq!(counter.0.into_inner(), 4000);
        assert_eq!(list_blob_names(&mock).len(), 1);
    }
}

#[test]
fn stalled_download_can_be_cancelled() {
    struct CancelAfterFirstBytes(AtomicU64);
    impl Progress for CancelAfterFirstBytes {
        fn advance(&self, bytes: u64) {
            self.0.fetch_add(bytes, Ordering::Relaxed);
        }

        fn is_cancelled(&self) -> bool {
            self.0.load(Ordering::Relaxed) > 0
        }
    }
    let (mock, repo) = start_mock_with_repo();
    mock.inject_fault("/resolve/", ResponseFault::StalledBody, ALWAYS);
    let error = mock.create_hub().fetch_file(&repo, WEIGHTS, &CancelAfterFirstBytes(0.into())).unwrap_err();
    assert!(matches!(error, HubError::Cancelled), "{error}");
}

#[test]
fn concurrent_fetches_download_once() {
    let (mock, repo) = start_mock_with_repo();
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                assert_eq!(fetch_bytes(&mock.create_hub(), &repo, WEIGHTS), generate_content(WEIGHTS))
            });
        }
    });
    assert_eq!(take_transfer_offsets(&mock), [0]);
}

#[test]
fn gated_repo_without_token_returns_access_hint() {
    let (mock, repo) = start_mock_with_repo();
    mock.gate_repo(&repo, "hf_valid");
    let error = mock.create_hub().fetch_file(&repo, WEIGHTS, &()).unwrap_err();
    assert!(matches!(error, HubError::Gated { has_token: false, .. }), "{error}");
    assert!(error.to_string().contains("/acme/tiny, then set HF_TOKEN"), "{error}");
    assert!(mock.take_requests().iter().all(|request| request.authorization.is_none()));
}

#[test]
fn expired_token_does_not_block_public_repo() {
    let (mock, repo) = start_mock_with_repo();
    let hub = mock.create_hub_with(Some(EXPIRED_TOKEN), false);
    assert_eq!(fetch_bytes(&hub, &repo, WEIGHTS), generate_content(WEIGHTS));
}

#[test]
fn expired_token_is_reported_for_other_repos() {
    let (mock, repo) = start_mock_with_repo();
    mock.gate_repo(&repo, "hf_valid");
    let hub = mock.create_hub_with(Some(EXPIRED_TOKEN), false);
    let errors =
        [repo, Repo::model("acme/private")].map(|repo| hub.fetch_file(&repo, WEIGHTS, &()).unwrap_err());
    assert!(
        matches!(errors, [HubError::Gated { has_token: true, .. }, HubError::TokenRejected { .. }]),
        "{errors:?}"
    );
}

#[derive(Default)]
struct LabelRecorder(Mutex<Vec<String>>);

impl Progress for LabelRecorder {
    fn start(&self, label: &str, _total_bytes: u64) {
        self.0.lock().unwrap().push(label.split(',').next().unwrap().into());
    }
}

#[test]
fn rate_limit_delay_is_awaited_and_reported() {
    let ((mock, repo), recorder) = (start_mock_with_repo(), LabelRecorder::default());
    for path_pattern in ["/api/", "/resolve/"] {
        mock.inject_fault(path_pattern, ResponseFault::RateLimited(1), 1);
    }
    let path = mock.create_hub().fetch_file(&repo, CONFIG, &recorder).unwrap();
    assert_eq!(fs::read(path).unwrap(), generate_content(CONFIG));
    assert_eq!(recorder.0.into_inner().unwrap(), ["Waiting 2 s", "Downloading config.json"].repeat(2));
}

#[test]
fn rate_limited_listing_uses_cache_without_retry() {
    let (mock, repo) = start_mock_with_repo();
    fetch_bytes(&mock.create_hub(), &repo, CONFIG);
    mock.take_requests();
    mock.inject_fault("/api/", ResponseFault::RateLimited(20), 1);
    assert_eq!(mock.create_hub().list_files(&repo, &()).unwrap().len(), 4);
    assert_eq!(mock.take_requests().len(), 1);
}

#[test]
fn delay_beyond_rate_limit_window_fails_without_retry() {
    let (mock, repo) = start_mock_with_repo();
    mock.inject_fault("/api/", ResponseFault::RateLimited(3600), 1);
    let cause = unwrap_network_error(mock.create_hub().list_files(&repo, &()).unwrap_err());
    assert!(matches!(cause, NetworkError::HubStatus { status, .. } if status == 429), "{cause}");
}

#[test]
fn token_errors_omit_token() {
    let (mock, repo) = start_mock_with_repo();
    mock.gate_repo(&repo, "hf_valid");
    let errors = ["hf_invalid", "hf_invalid\u{7}"]
        .map(|token| mock.create_hub_with(Some(token), false).fetch_file(&repo, WEIGHTS, &()).unwrap_err());
    assert!(
        matches!(errors, [HubError::Gated { has_token: true, .. }, HubError::InvalidToken]),
        "{errors:?}"
    );
    for error in errors {
        assert!(error.kind().is_bad_input());
        assert!(!format!("{error} {error:?}").contains("hf_invalid"));
    }
}

#[test]
fn token_is_sent_only_to_hub_origin() {
    let (mock, repo) = start_mock_with_repo();
    mock.gate_repo(&repo, "hf_valid");
    let hub = mock.create_hub_with(Some("hf_valid\n"), false);
    assert_eq!(fetch_bytes(&hub, &repo, WEIGHTS), generate_content(WEIGHTS));
    let (hub_requests, file_server_requests): (Vec<_>, Vec<_>) =
        mock.take_requests().into_iter().partition(|request| request.is_at_hub);
    assert!(hub_requests.iter().all(|request| request.authorization.as_deref() == Some("Bearer hf_valid")));
    // The file server receives the second page of the listing and both redirects of the download.
    assert_eq!(Vec::from_iter(file_server_requests.iter().map(|request| &request.authorization)), [&None; 3]);
}

#[test]
fn invalid_repo_id_is_rejected_without_request() {
    let mock = MockHub::start();
    for id in ["", "../x", "a/b/c", "a/", "a b/c", "a/b?c", "a--b"] {
        assert!(
            matches!(mock.create_hub().list_files(&Repo::model(id), &()), Err(HubError::InvalidRepoId(_))),
            "{id}"
        );
    }
    assert!(mock.take_requests().is_empty());
}

#[test]
fn path_traversal_in_requested_path_is_rejected() {
    let (mock, repo) = start_mock_with_repo();
    fetch_bytes(&mock.create_hub(), &repo, CONFIG);
    let result = mock.create_hub().fetch_file(&repo, "../../refs/main", &());
    assert!(matches!(result, Err(HubError::FileNotFound { .. })));
}

#[test]
fn path_traversal_in_listing_is_rejected() {
    let (mock, repo) = start_mock_with_repo();
    mock.add_file(&repo, "../../escape", "x");
    let error = mock.create_hub().fetch_file(&repo, WEIGHTS, &()).unwrap_err();
    assert!(matches!(unwrap_network_error(error), NetworkError::UnsafeListing));
}

#[test]
fn hf_environment_variables_configure_hub() {
    let home = tempfile::tempdir().unwrap();
    fs::write(home.path().join("token"), "hf_file\r\n").unwrap();
    let resolve_settings = |variables: &[(&str, &str)]| {
        let mut variables: HashMap<_, _> = variables.iter().copied().collect();
        variables.insert("HF_HOME", home.path().to_str().unwrap());
        let hub = Hub::from_variables(false, |name| variables.get(name).map(|value| value.to_string()));
        (hub.settings.endpoint, hub.cache_directory, hub.settings.token.unwrap(), hub.offline)
    };
    assert_eq!(
        resolve_settings(&[("HF_HUB_OFFLINE", "0"), ("HF_TOKEN", ""), ("HF_HUB_CACHE", "")]),
        (DEFAULT_ENDPOINT.into(), home.path().join("hub"), "hf_file".into(), false)
    );
    let overrides =
        [("HF_HUB_OFFLINE", "TRUE"), ("HF_TOKEN", "t"), ("HF_HUB_CACHE", "c"), ("HF_ENDPOINT", "http://e/")];
    assert_eq!(resolve_settings(&overrides), ("http://e".into(), "c".into(), "t".into(), true));
}

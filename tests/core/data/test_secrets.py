"""One rule says what a credential is."""

import pytest

from stretto.core.data.secrets import Secrets, credentials_in, without_credentials

KEY = "9f8e7d6c5b4a39281706"


@pytest.mark.parametrize(
    ("name", "value", "credential"),
    [
        ("x-api-key", "plain-words", "plain-words"),
        ("Ocp-Apim-Subscription-Key", "abc", "abc"),
        ("Cookie", "session=abc", "session=abc"),
        ("GITHUB_PAT", "abcdefgh", "abcdefgh"),
        ("X-Gateway", "Bearer opensesame", "opensesame"),
        ("X-Gateway", "sk-live-4u", "sk-live-4u"),
        ("X-Gateway", f"eu {KEY}", KEY),
        ("DATABASE_URL", "postgres://app:hunter2@db/shop", "hunter2"),
        ("query", "?api-version=1&code=opensesame", "opensesame"),
    ],
)
def test_a_credential_is_known_by_its_name_place_or_look(name, value, credential):
    assert credential in credentials_in(name, value)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("X-App", "acme-support-desk"),
        ("Content-Type", "application/json"),
        ("X-Org-Id", "12345678"),
        ("anthropic-beta", "interleaved-thinking-2025-05-14"),
        ("X-Auth-Type", "service-account"),
        ("MAX_TOKENS", "10000000"),
        ("AUTHOR", "somebody"),
        ("BASE_URL", "http://localhost:8080/users/a@b"),
    ],
)
def test_an_ordinary_value_is_no_credential(name, value):
    assert credentials_in(name, value) == []


@pytest.mark.parametrize(
    ("name", "one", "other", "same"),
    [
        ("API_KEY", "old", "new", True),
        ("password", "a", "b", True),
        ("TOKEN", f"a{KEY}", f"b{KEY}", True),
        ("DATABASE", "postgres://app:one@db/shop", "postgres://app:two@db/shop", True),
        ("DATABASE", "postgres://app:one@db/shop", "postgres://app:one@db/test", False),
        ("SORT_KEY", "price", "date", False),
        ("SORT_KEY", "expected_delivery_date", "expected_shipping_date", False),
        ("STOP_TOKEN", "</s>", "END", False),
        ("SHEET_ID", f"a{KEY}", f"b{KEY}", False),
    ],
)
def test_a_constant_in_code_loses_only_what_is_surely_a_credential(name, one, other, same):
    assert (without_credentials(name, one) == without_credentials(name, other)) is same


@pytest.mark.parametrize("password", ["hunter2", "p@ss", "a/b+c=", "a:b", "%40x", "1234"])
def test_an_error_loses_the_password_of_any_url_and_nothing_else(password):
    said = "no route to redis://:{0}@cache:6379/0 or amqp://me:{0}@mq/v, tell ops@example.com"
    assert Secrets().scrub_error(said.format(password)) == said.format("[secret]")

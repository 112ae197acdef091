"""Taking passwords and signatures out of URIs, before they are shown or stored."""

import re

# The credentials between "://" and the host, with their "@".
USER_PART = re.compile(
    r"""
    (?<=://)
    (?:
        [^/:@\s]* : (?!\d+/) [^@\s]*            # key:secret, but not host:port/. A secret may hold "/".
      | (?<!abfs://) (?<!abfss://) [^/@\s]*     # a lone token. Azure has a container's name here, which is no secret.
    )
    @
    (?: [^/@\s]* @ )*                           # a secret may hold "@" too
    """,
    re.VERBOSE,
)
_URI_WITH_QUERY = re.compile(
    r"""
    (?P<path> :// [^\s?]* )
    \?
    (?P<query> [^\s'"=&/]+ = [^\s'"]*? )        # it begins with name=, so the "?" of a glob starts no query
    (?= [.,:;)]? (?: [\s'"] | $ ) )             # punctuation at the end belongs to the sentence around the URI
    """,
    re.VERBOSE,
)
# Those options of pyarrow's clients that say where and how to connect. Any other may be a credential.
_PUBLIC_OPTION = re.compile(
    r"(region|scheme|endpoint_override|allow_\w+|tls_\w+|enable_tls|credential_kind|\w+_storage_authority|location"
    r"|project_id|retry_limit_seconds|smart_defaults|replication|buffer_size|default_block_size)="
)


def without_secrets(text: str) -> str:
    """Remove the credentials from one URI, or from every URI that a message quotes."""
    if "://" not in text:
        return text
    return _URI_WITH_QUERY.sub(_keep_public_options, USER_PART.sub("", text))


def _keep_public_options(uri: re.Match[str]) -> str:
    options = [option for option in uri["query"].split("&") if _PUBLIC_OPTION.match(option)]
    if not options:
        return uri["path"]
    return f"{uri['path']}?{'&'.join(options)}"

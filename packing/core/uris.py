"""Taking passwords and signatures out of URIs, before they are shown or stored."""

import re

# A secret key may hold "/" and "@". Azure puts a container's name in this place, which is no secret.
USER_PART = re.compile(r"(?<=://)(?:[^/:@\s]*:(?!\d+/)[^@\s]*|(?<!abfs://)(?<!abfss://)[^/@\s]*)@(?:[^/@\s]*@)*")
_QUERY = re.compile(r"""(://[^\s?]*)\?([^\s'"=&/]+=[^\s'"]*?)(?=[.,:;)]?(?:[\s'"]|$))""")
# Those options of pyarrow's clients that say where and how to connect. Any other may be a credential.
_OPTIONS = re.compile(
    r"(region|scheme|endpoint_override|allow_\w+|tls_\w+|enable_tls|credential_kind|\w+_storage_authority|location"
    r"|project_id|retry_limit_seconds|smart_defaults|replication|buffer_size|default_block_size)="
)


def without_secrets(text: str) -> str:
    """For one URI, or a message that quotes some."""

    def public(match: re.Match[str]) -> str:
        options = "&".join(filter(_OPTIONS.match, match[2].split("&")))
        return match[1] + f"?{options}" * bool(options)

    return _QUERY.sub(public, USER_PART.sub("", text)) if "://" in text else text

"""The proxy that the environment names for a server."""

from urllib.request import getproxies, proxy_bypass

import httpx


def proxy_for(url: httpx.URL) -> str | None:
    """The proxy of the URL's scheme or else ALL_PROXY, unless NO_PROXY exempts the host."""
    proxies = getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or _is_exempt(url, proxies.get("no", "")):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _is_exempt(url: httpx.URL, no_proxy: str) -> bool:
    hosts = url.host, url.netloc.decode()
    # urllib does not know these forms, which httpx's users write: a star among other entries, and a host with a scheme.
    forms = {"*", *(f"{scheme}://{host}" for scheme in (url.scheme, "all") for host in hosts)}
    return any(entry.strip().lower() in forms for entry in no_proxy.split(",")) or any(map(proxy_bypass, hosts))

// The calls to OpenSSL.
#include "net/crypto.hpp"

#include <openssl/err.h>
#include <openssl/hmac.h>
#include <openssl/ssl.h>
#include <pthread.h>

#include <cstring>
#include <mutex>

namespace unisono::internal {
namespace {

// OpenSSL takes locks of its own as it looks up an algorithm, and a child that was forked meanwhile
// would find them taken for ever. So such calls hold this lock, which a fork waits for.
std::unique_lock<std::mutex> lock_openssl() {
  static std::mutex mutex;
  [[maybe_unused]] static const int status = [] {
    const auto unlock = [] { mutex.unlock(); };
    return pthread_atfork([] { mutex.lock(); }, unlock, unlock);
  }();
  std::unique_lock lock(mutex);
  // Its clean-up at exit would pull its tables from under our threads.
  OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr);
  return lock;
}

void require_openssl(bool has_succeeded) {
  if (has_succeeded) return;
  const char* reason = ERR_reason_error_string(ERR_get_error());
  ERR_clear_error();
  throw Error(Code::system, fmt::format("OpenSSL has failed, and may be out of memory: {}",
                                        reason != nullptr ? reason : "it gives no reason"));
}

}  // namespace

Token keyed_digest(std::string_view key, std::string_view text) {
  const auto lock = lock_openssl();
  std::array<unsigned char, EVP_MAX_MD_SIZE> hash{};
  require_openssl(HMAC(EVP_sha256(), key.empty() ? "" : key.data(), static_cast<int>(key.size()),
                       reinterpret_cast<const unsigned char*>(text.data()), text.size(),
                       hash.data(), nullptr) != nullptr);
  Token digest;
  std::copy_n(hash.begin(), digest.size(), digest.begin());
  return digest;
}

// OpenSSL's own socket BIO would raise SIGPIPE, and make a system call for each record.
struct Tls::Callbacks {
  static int read(BIO* bio, char* data, size_t room, size_t* length) {
    iovec part{data, room};
    BIO_clear_retry_flags(bio);
    if (caught([&] { *length = static_cast<Tls*>(BIO_get_data(bio))->stream_->read({&part, 1}); }))
      return 0;
    if (*length == 0) BIO_set_retry_read(bio);
    return *length != 0 ? 1 : 0;
  }

  static int write(BIO* bio, const char* data, size_t bytes, size_t* length) {
    *length = bytes;
    return caught([&] { static_cast<Tls*>(BIO_get_data(bio))->records_.append(data, bytes); }) ? 0
                                                                                               : 1;
  }

  static unsigned give_key(SSL* session, const char* /*name*/, unsigned char* key, unsigned) {
    const Token& own = static_cast<Tls*>(SSL_get_app_data(session))->key_;
    std::ranges::copy(own, key);
    return own.size();
  }

  static unsigned name_key(SSL* session, const char* /*hint*/, char* name, unsigned /*room*/,
                           unsigned char* key, unsigned room) {
    std::ranges::copy("unisono", name);
    return give_key(session, name, key, room);
  }

  static BIO_METHOD* make_method() {
    BIO_METHOD* method = BIO_meth_new(BIO_TYPE_SOURCE_SINK, "unisono");
    require_openssl(method != nullptr);
    BIO_meth_set_read_ex(method, read);
    BIO_meth_set_write_ex(method, write);
    BIO_meth_set_ctrl(
        method, [](BIO*, int command, long, void*) { return command == BIO_CTRL_FLUSH ? 1L : 0L; });
    return method;
  }

  static SSL_CTX* make_context() {
    SSL_CTX* context = SSL_CTX_new(TLS_method());
    require_openssl(context != nullptr &&
                    SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) == 1 &&
                    SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256") == 1);
    SSL_CTX_set_psk_client_callback(context, name_key);
    SSL_CTX_set_psk_server_callback(context, give_key);
    SSL_CTX_set_num_tickets(context, 0);
    SSL_CTX_set_read_ahead(context, 1);
    SSL_CTX_set_default_read_buffer_len(context, 64 << 10);
    return context;
  }
};

Tls::Tls(const Token& key, bool is_client) : key_(key), session_(nullptr, SSL_free) {
  const auto lock = lock_openssl();
  static SSL_CTX* const context = Callbacks::make_context();
  static const BIO_METHOD* const method = Callbacks::make_method();
  session_.reset(SSL_new(context));
  BIO* bio = session_ ? BIO_new(method) : nullptr;
  require_openssl(bio != nullptr);
  BIO_set_data(bio, this);
  BIO_set_init(bio, 1);
  SSL_set_bio(session_.get(), bio, bio);
  SSL_set_app_data(session_.get(), this);
  // No certificate is trusted, and we have none. So only the key can complete a handshake.
  if (is_client) SSL_set_verify(session_.get(), SSL_VERIFY_PEER, nullptr);
  is_client ? SSL_set_connect_state(session_.get()) : SSL_set_accept_state(session_.get());
}

bool Tls::succeeded(int status) {
  if (status == 1) return true;
  if (SSL_get_error(session_.get(), status) != SSL_ERROR_WANT_READ) stream_->set_broken();
  ERR_clear_error();
  return false;
}

// Returns whether the kernel has all records.
bool Tls::flush() {
  while (flushed_ < records_.size()) {
    iovec rest{&records_[flushed_], records_.size() - flushed_};
    const size_t written = stream_->write({&rest, 1});
    if (written == 0) return false;
    flushed_ += written;
  }
  records_.clear();
  flushed_ = 0;
  return true;
}

bool Tls::shake_hands(ByteStream& stream) {
  const auto lock = lock_openssl();
  stream_ = &stream;
  ERR_clear_error();
  const bool is_complete = succeeded(SSL_do_handshake(session_.get()));
  return flush() && is_complete;
}

size_t Tls::read(ByteStream& stream, std::span<iovec> parts) {
  stream_ = &stream;
  // SSL_get_error() would take an error that the program has left on this thread for ours.
  if (ERR_peek_error() != 0) ERR_clear_error();
  size_t total = 0;
  for (const iovec part : parts) {
    for (size_t done = 0, length = 0; done < part.iov_len; done += length, total += length) {
      if ((total != 0 && SSL_has_pending(session_.get()) == 0) ||
          !succeeded(SSL_read_ex(session_.get(), static_cast<char*>(part.iov_base) + done,
                                 part.iov_len - done, &length)))
        return total;
    }
  }
  return total;
}

size_t Tls::write(ByteStream& stream, std::span<iovec> parts) {
  // The records should still be in the cache when the kernel copies them.
  constexpr size_t kMostAtOnce = 128 << 10;
  // AES-GCM is safe for 2^24 records under one key (RFC 8446, 5.5), and OpenSSL does not count.
  constexpr size_t kMostRecordsUnderKey = 1 << 14;
  stream_ = &stream;
  if (plain_bytes_ == 0 && stream.can_write()) {
    if (records_under_key_ >= kMostRecordsUnderKey) {
      succeeded(SSL_key_update(session_.get(), SSL_KEY_UPDATE_NOT_REQUESTED));
      records_under_key_ = 0;
    }
    for (const iovec part : parts) {
      size_t length = std::min(part.iov_len, kMostAtOnce - plain_bytes_);
      if (length == 0 || !succeeded(SSL_write_ex(session_.get(), part.iov_base, length, &length)))
        break;
      plain_bytes_ += length;
      records_under_key_ += 1 + (length / SSL3_RT_MAX_PLAIN_LENGTH);
    }
  }
  return flush() ? std::exchange(plain_bytes_, 0) : 0;
}

}  // namespace unisono::internal

import java.io.IOException;
import java.net.InetAddress;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.concurrent.Callable;
import java.util.concurrent.Semaphore;

import jakarta.servlet.http.HttpServlet;
import jakarta.servlet.http.HttpServletRequest;
import jakarta.servlet.http.HttpServletResponse;
import org.apache.catalina.startup.Tomcat;
import org.apache.hc.client5.http.classic.methods.HttpGet;
import org.apache.hc.client5.http.config.ConnectionConfig;
import org.apache.hc.client5.http.config.RequestConfig;
import org.apache.hc.client5.http.impl.classic.CloseableHttpClient;
import org.apache.hc.client5.http.impl.classic.HttpClients;
import org.apache.hc.client5.http.impl.io.PoolingHttpClientConnectionManagerBuilder;
import org.apache.hc.core5.util.Timeout;

/** An order service that calls a broker. Each path is one way to write it, wrong or right. */
public class Orders extends HttpServlet {
    static final String BROKER = "http://127.0.0.7:7001/";

    final CloseableHttpClient patient = pooled(Timeout.ofMinutes(10));
    final CloseableHttpClient impatient = pooled(Timeout.ofMilliseconds(500));
    final Semaphore bulkhead = new Semaphore(4);

    static CloseableHttpClient pooled(Timeout timeout) {
        var pool = PoolingHttpClientConnectionManagerBuilder.create().setMaxConnTotal(50).setMaxConnPerRoute(50)
            .setDefaultConnectionConfig(ConnectionConfig.custom().setConnectTimeout(timeout).build());
        var waits = RequestConfig.custom().setConnectionRequestTimeout(timeout).setResponseTimeout(timeout);
        return HttpClients.custom().setConnectionManager(pool.build()).setDefaultRequestConfig(waits.build())
            .disableAutomaticRetries().build();
    }

    static int call(CloseableHttpClient client) throws IOException {
        return client.execute(new HttpGet(BROKER), response -> response.getCode());
    }

    int statusOnly() throws IOException {
        var response = patient.executeOpen(null, new HttpGet(BROKER), null);
        if (response.getCode() != 200) {
            return response.getCode();
        }
        response.close();
        return 200;
    }

    int guarded() throws IOException {
        if (!bulkhead.tryAcquire()) {
            return 503;
        }
        try {
            return call(impatient);
        } finally {
            bulkhead.release();
        }
    }

    static int listAndClose() throws IOException {
        try (var inbox = Files.list(Path.of("."))) {
            return inbox.count() > 0 ? 200 : 404;
        }
    }

    @Override
    protected void doGet(HttpServletRequest request, HttpServletResponse response) {
        Callable<Integer> work = switch (request.getRequestURI()) {
            case "/client-per-request" -> () -> call(HttpClients.createDefault());
            case "/shared-client" -> () -> call(patient);
            case "/status-only" -> this::statusOnly;
            case "/guarded" -> this::guarded;
            case "/list" -> () -> Files.list(Path.of(".")).count() > 0 ? 200 : 404;
            case "/list-and-close" -> Orders::listAndClose;
            default -> () -> 200;
        };
        try {
            response.setStatus(work.call());
        } catch (Exception failure) {
            response.setStatus(504);
        }
    }

    public static void main(String[] arguments) throws Exception {
        var tomcat = new Tomcat();
        tomcat.setPort(8080);
        var connector = tomcat.getConnector();
        connector.setProperty("address", InetAddress.getLoopbackAddress().getHostAddress());
        connector.setProperty("maxThreads", "60");
        connector.setProperty("maxKeepAliveRequests", "-1");
        connector.setProperty("maxConnections", System.getProperty("maxConnections", "8192"));
        var context = tomcat.addContext("", null);
        Tomcat.addServlet(context, "orders", new Orders());
        context.addServletMappingDecoded("/", "orders");
        tomcat.start();
        tomcat.getServer().await();
    }
}
